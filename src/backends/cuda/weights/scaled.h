// How a matrix lies in GPU memory whose weights are not exact in bf16, so that scales multiply sums: block FP8 and
// affine weights. Tiles, and the owner of each pair of columns, are as in packed.h, but a unit has 128 columns.
//
// A code is cut into one or two planes of 1, 2, 4 or 8 bits, and a plane of w bits takes w of a thread's words for each
// 64 columns. Bytes 0 and 2 of a word hold even and odd columns of row g, and bytes 1 and 3 those of row g + 8. The
// unit's scales follow its codes.
#pragma once

#include <cstdint>

#include "base/numbers.h"

namespace lockstep::cuda {

inline constexpr int kScaledUnitColumns = 128;
// The columns whose codes are summed before their scale applies, whatever the stored group is.
inline constexpr int kRunColumns = 32;
inline constexpr int kUnitRuns = kScaledUnitColumns / kRunColumns;
// Unsigned codes unpack to 2^-6 of their value; the row's scale makes up for it.
inline constexpr float kUnsignedMakeup = 64;

LOCKSTEP_HOST_DEVICE constexpr int low_plane_bits(int bits) { return bits >= 8 ? 8 : bits >= 4 ? 4 : 2; }

// Of word `word` of a thread, for the unit's first or second 64 columns.
LOCKSTEP_HOST_DEVICE constexpr int plane_word_offset(int thread, int word, int side) {
  return word * 256 + thread * 8 + side * 4;
}

struct ScaledLayout {
  enum class Codes : uint8_t { kUnsigned, kE4m3, kBf16 };
  // What a row has for each group: a word with the scale in its low half and the bias in its high one; a float; or a
  // float, and another for the bias after all of the unit's scales.
  enum class Scales : uint8_t { kBf16Pair, kF16Pair, kFloat, kTwoFloats };

  Codes codes = Codes::kUnsigned;
  Scales scales = Scales::kBf16Pair;
  uint8_t bits = 0;
  uint8_t group_shift = 0;       // a group has 2^group_shift runs
  uint8_t scale_rows = 8;        // of each half of a tile; 2 where its eight rows share their scales
  bool has_zero_points = false;  // a pair's high half is minus the zero point, which the scale has yet to multiply

  [[nodiscard]] LOCKSTEP_HOST_DEVICE int groups() const { return kUnitRuns >> group_shift; }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE int scale_bytes() const { return groups() * scale_rows * 8; }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE int unit_bytes() const {
    return bits * 256 + scale_bytes() * (scales == Scales::kTwoFloats ? 2 : 1);
  }
  // Offsets in a unit, for a row of the tile.
  [[nodiscard]] LOCKSTEP_HOST_DEVICE int scale_offset(int row, int group) const {
    return bits * 256 + (group * scale_rows + (row & (scale_rows - 1))) * 8 + row / 8 * 4;
  }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE static int byte_offset(int row, int column, int word) {
    return plane_word_offset(row % 8 * 4 + column % 8 / 2, word, column / 64) + column % 2 * 2 + row / 8;
  }
};

}  // namespace lockstep::cuda
