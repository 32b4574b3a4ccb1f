#pragma once

#include <bit>

#include "checkpoint/blocks/block_form.h"
#include "checkpoint/blocks/grids.h"

namespace lockstep {

constexpr BlockTables make_block_tables() {
  constexpr int kEntriesOfFour = 768;
  BlockTables tables{.values = {{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113},
                                {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15},
                                {4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62},
                                {8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43},
                                {-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7},
                                {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}}};
  const auto spread = [](uint32_t fields, int bits) {
    uint32_t word = 0;
    for (int at = 0; at < 8; ++at) word |= (fields >> (at * bits) & ((1U << bits) - 1)) << (4 * at);
    return word;
  };
  uint32_t* word = tables.words;
  for (int entry = 0; entry < BlockTables::kGridWords; ++entry)
    *word++ = spread(kGridEntries[entry], entry < kEntriesOfFour ? 3 : 2);
  for (uint32_t signs = 0; signs < 256; ++signs) *word++ = spread(signs, 1) << 3;
  // An eighth sign makes their count even.
  for (uint32_t signs = 0; signs < 128; ++signs) *word++ = spread(signs | (std::popcount(signs) & 1U) << 7, 1) << 3;
  word[1] = 0x88888888U;
  return tables;
}

}  // namespace lockstep
