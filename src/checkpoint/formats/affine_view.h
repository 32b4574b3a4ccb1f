// Reads affine weights in any of their packings, on the host or on a GPU.
#pragma once

#include <cstddef>
#include <cstdint>

#include "checkpoint/source.h"

namespace lockstep {

// Whether scales and zero points have a run for each group, and not for each row.
LOCKSTEP_HOST_DEVICE constexpr bool is_transposed(AffinePacking packing) {
  return packing != AffinePacking::kMlx && packing != AffinePacking::kCompressedTensors;
}

// Backends keep a scale for each 32, 64 or 128 columns, and repeat that of a larger group.
LOCKSTEP_HOST_DEVICE constexpr int loaded_group(int group) {
  return group % 128 == 0 ? 128 : group % 64 == 0 ? 64 : 32;
}

// The words that a stream of `count` numbers takes.
LOCKSTEP_HOST_DEVICE constexpr int64_t stream_words(int64_t count, int bits) {
  return ceil_div<int64_t>(count * bits, 32);
}

// A MatrixSource whose bytes can be read in place.
struct AffineView {
  const uint8_t* codes = nullptr;
  const uint8_t* scales = nullptr;
  const uint8_t* biases = nullptr;  // or zero points; null if it has none
  AffinePacking packing = AffinePacking::kMlx;
  ScaleType scale_type = ScaleType::kBf16;
  int bits = 0;
  int group = 0;
  int rows = 0;
  int columns = 0;

  [[nodiscard]] LOCKSTEP_HOST_DEVICE uint32_t code(int row, int column) const {
    if (packing == AffinePacking::kAwq) return along_run(codes, column, row);
    if (is_transposed(packing)) return number(codes, row, rows, column);
    return affine_code(codes, bits, static_cast<size_t>(row) * columns + column);
  }

  // Each of these is of the group that holds `column`.
  [[nodiscard]] LOCKSTEP_HOST_DEVICE size_t scale_index(int row, int column) const {
    if (is_transposed(packing)) return static_cast<size_t>(column / group) * rows + row;
    return static_cast<size_t>(row) * (columns / group) + column / group;
  }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE float scale(int row, int column) const {
    return scale_at(scales, scale_type, scale_index(row, column));
  }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE float bias(int row, int column) const {
    if (packing == AffinePacking::kMlx) return scale_at(biases, scale_type, scale_index(row, column));
    return scale(row, column) * -zero_point(row, column);
  }
  // Minus the zero point, in the type of the scales, which holds it exactly. Not for kMlx.
  [[nodiscard]] LOCKSTEP_HOST_DEVICE uint32_t negated_zero_point_bits(int row, int column) const {
    const float value = -zero_point(row, column);
    if (scale_type == ScaleType::kF16) return 0x8000U | (bits_of(value * 0x1p-112F) >> 13 & 0x7FFFU);
    return scale_type == ScaleType::kBf16 ? bits_of(value) >> 16 : bits_of(value);
  }

 private:
  [[nodiscard]] LOCKSTEP_HOST_DEVICE float zero_point(int row, int column) const {
    if (biases == nullptr) return static_cast<float>(1 << (bits - 1));
    if (!is_transposed(packing)) return static_cast<float>(number(biases, column / group, columns / group, row));
    return static_cast<float>(along_run(biases, column / group, row) + (packing == AffinePacking::kGptq ? 1 : 0));
  }

  // Of a tensor that is a series of streams, each with a number for every row.
  [[nodiscard]] LOCKSTEP_HOST_DEVICE uint32_t along_run(const uint8_t* words, int run, int row) const {
    const int place = packing == AffinePacking::kAwq ? row / 8 * 8 + row % 8 / 2 + row % 2 * 4 : row;
    return affine_code(words + stream_words(rows, bits) * run * 4, bits, place);
  }

  // Number `index` of the stream whose words are `step` apart, from word `first` on.
  [[nodiscard]] LOCKSTEP_HOST_DEVICE uint32_t number(const uint8_t* words, int first, int step, int index) const {
    const auto byte = [&](size_t at) { return uint32_t{words[4 * (first + at / 4 * step) + at % 4]}; };
    const size_t bit = static_cast<size_t>(index) * bits;
    const uint32_t window = byte(bit / 8) | (bit % 8 + bits > 8 ? byte(bit / 8 + 1) << 8 : 0);
    return (window >> (bit % 8)) & ((1U << bits) - 1);
  }
};

}  // namespace lockstep
