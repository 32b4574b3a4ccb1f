// How a matrix lies in GPU memory whose weights are not exact in bf16, so that scales multiply sums: block FP8, affine
// weights and GGUF's blocks. Tiles, and the owner of each pair of columns, are as in packed.h, but a unit has 128
// columns, and is two halves of eight rows. Each half has a layout of its own, so a gate and its up may differ in type.
//
// A half has its rows' codes, and then a record of scales for each row. A code is cut into one or two planes of 1, 2,
// 4, 8 or 16 bits. A plane of w bits takes w words of each thread, with even columns in their low halves. A table's
// nibbles are in the order of the thread's columns. Of a grid, thread c has the code of run c of each quarter, as one
// stream. Its whole words are planes, and all threads' last bits follow them.
#pragma once

#include <algorithm>
#include <cstdint>

#include "checkpoint/blocks/block_form.h"

namespace lockstep::cuda {

inline constexpr int kScaledUnitColumns = kStripColumns;
inline constexpr int kHalfRows = 8;
inline constexpr int kQuarterColumns = kScaledUnitColumns / 4;
inline constexpr int kMostBiasTerms = 3;
// Integer codes unpack to 2^-6 of their value; the row's scale makes up for it.
inline constexpr float kIntegerMakeup = 64;

LOCKSTEP_HOST_DEVICE constexpr int low_plane_bits(int bits) { return bits >= 8 ? bits : bits >= 4 ? 4 : 2; }

// Where pair `pair` of a thread lies in a plane, counted through the low halves of its words. Above four low bits,
// pairs that are a byte apart there are so here too, and one instruction joins both.
LOCKSTEP_HOST_DEVICE constexpr int plane_bit(int first, int width, int pair) {
  if (first != 4) return pair * width;
  const int slot = (pair / 4 * 2 + pair % 2) * width;
  return slot / 8 * 16 + pair / 2 % 2 * 8 + slot % 8;
}

// Of word `word` of a thread, in the plane of `width` bits from bit `first` on. A thread loads up to four at once.
LOCKSTEP_HOST_DEVICE constexpr int plane_word_offset(int first, int width, int thread, int word) {
  return first * 128 + word / 4 * 512 + (thread * (width < 4 ? width : 4) + word % 4) * 4;
}

// A grid's eight signs are held in the order that one product spreads over the highest bits of eight nibbles.
LOCKSTEP_HOST_DEVICE constexpr int sign_bit(int column) { return 3 + column % 2 * 4 - column / 2; }
LOCKSTEP_HOST_DEVICE constexpr uint32_t spread_signs(uint32_t signs) { return signs * 0x08040201U & 0x88888888U; }

// With two indexes and eight signs, thread c has index c / 2 of runs 2 (c % 2) and the next, with their signs. The
// threads then trade only once.
LOCKSTEP_HOST_DEVICE constexpr bool shares_runs(const BlockForm& form) {
  return form.indexes == 2 && form.bits == 2 * form.index_bits + kGridRun;
}

struct HalfLayout {
  enum class Codes : uint8_t { kInteger, kE4m3, kBf16 };  // `form` tells integers apart
  // What a record has for each group: a word with the scale in its low half and the bias in its high one; one or two
  // floats; or what `form` says.
  enum class Scales : uint8_t { kBf16Pair, kF16Pair, kFloat, kTwoFloats, kOfBlocks };

  Codes codes = Codes::kInteger;
  Scales scales = Scales::kBf16Pair;
  BlockForm form;
  bool shares_record = false;    // its eight rows have one
  bool has_zero_points = false;  // a pair's high half is minus the zero point, which the scale has yet to multiply
  // These follow from the rest.
  uint8_t group_shift = 0;
  uint8_t record_bytes = 0;
  uint16_t records_offset = 0;

  bool operator==(const HalfLayout&) const = default;

  [[nodiscard]] constexpr HalfLayout completed() const {
    HalfLayout whole = *this;
    for (whole.group_shift = 4; 1 << whole.group_shift < form.group;) ++whole.group_shift;
    const int plain_bytes = kScaledUnitColumns / form.group * (scales == Scales::kTwoFloats ? 8 : 4);
    whole.record_bytes = static_cast<uint8_t>(scales == Scales::kOfBlocks ? 2 * form.record_halves() : plain_bytes);
    whole.records_offset = static_cast<uint16_t>(kHalfRows * form.code_bytes());
    return whole;
  }
  [[nodiscard]] constexpr uint8_t runs() const {
    return form.group < kQuarterColumns ? 8 : form.group < kScaledUnitColumns ? 4 : 1;
  }
  [[nodiscard]] constexpr uint8_t bias_terms() const {
    if (!form.has_offsets) return 0;
    if (scales == Scales::kTwoFloats || (has_zero_points && form.bits > 6)) return kMostBiasTerms;
    return scales == Scales::kBf16Pair && !has_zero_points ? 1 : 2;
  }
  [[nodiscard]] constexpr int size_bytes() const {
    return records_offset + round_up(record_bytes * (shares_record ? 1 : kHalfRows), 16);
  }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE int record_offset(int row) const {
    return records_offset + (shares_record ? 0 : row * record_bytes);
  }
};

struct ScaledLayout {
  HalfLayout halves[2];
  uint16_t second_offset = 0;
  uint8_t runs = 0;           // of a unit: 1, 4 or 8. A run's codes are summed before their scale applies
  uint8_t bias_terms = 0;     // of bf16, that hold a bias. One has 8 bits, and two 17
  uint8_t usual = UINT8_MAX;  // see usual_layouts.h
  uint16_t all_bytes = 0;

  ScaledLayout() = default;
  constexpr ScaledLayout(const HalfLayout& first, const HalfLayout& second)
      : halves{first.completed(), second.completed()},
        second_offset(static_cast<uint16_t>(halves[0].size_bytes())),
        runs(std::max(first.runs(), second.runs())),
        bias_terms(std::max(first.bias_terms(), second.bias_terms())),
        all_bytes(static_cast<uint16_t>(second_offset + halves[1].size_bytes())) {}

  [[nodiscard]] LOCKSTEP_HOST_DEVICE int unit_bytes() const { return all_bytes; }
  // Of each quarter, those that have a bias of their own.
  [[nodiscard]] LOCKSTEP_HOST_DEVICE int biased_parts() const { return bias_terms == 0 ? 0 : has_short_runs() ? 2 : 1; }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE bool has_short_runs() const { return runs == 8; }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE bool has_integers() const {
    return halves[0].codes == HalfLayout::Codes::kInteger;
  }
  // Both are for a row of the tile.
  [[nodiscard]] LOCKSTEP_HOST_DEVICE HalfLayout half_of(int row) const {
    return row < kHalfRows ? halves[0] : halves[1];
  }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE int half_offset(int row) const { return row < kHalfRows ? 0 : second_offset; }
};

}  // namespace lockstep::cuda
