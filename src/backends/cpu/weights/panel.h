// How weights and inputs lie in memory for a product.
#pragma once

#include <cstddef>
#include <cstdint>

#include "checkpoint/source.h"

namespace lockstep {

inline constexpr int kPanelRows = 32;
inline constexpr int kChunkColumns = 128;
inline constexpr int kSumStride = 2 * kPanelRows;  // an input's sums with two panels lie side by side

// A panel is a run of chunks, so that a product reads it as one rising stream. A chunk holds its groups' scales as
// [group][scale, bias][row], then its codes as [word of a stored row][row]: a vector takes one column of several rows.
struct PanelLayout {
  WeightFormat format = WeightFormat::kBf16;  // never kF16, kF32 or kFp8
  ScaleType scale_type = ScaleType::kBf16;    // of block FP8 and affine weights
  int columns = 0;
  int code_bits = 16;
  int group = kChunkColumns;     // columns that share a scale
  int scale_bytes = 0;           // of one scale or bias; 0 where there are none
  bool has_zero_points = false;  // in a bias's place is minus the zero point, which the scale has yet to multiply
  // A chunk of blocks is a strip: its record as [half][row], then its codes. A grid's lie row by row.
  BlockType block = BlockType::kPlain;
  BlockForm form;

  [[nodiscard]] bool has_strips() const { return format == WeightFormat::kBlocks; }
  [[nodiscard]] bool has_grid() const { return form.codes == BlockForm::Codes::kGrid; }
  [[nodiscard]] int planes() const { return format == WeightFormat::kAffine ? 2 : 1; }
  [[nodiscard]] int words() const { return ceil_div(columns * code_bits, 32); }
  [[nodiscard]] int groups() const { return scale_bytes == 0 ? 0 : ceil_div(columns, group); }
  [[nodiscard]] int chunk_words() const { return kChunkColumns / 32 * code_bits; }
  [[nodiscard]] int chunk_scale_bytes() const {
    return (has_strips() ? 2 * form.record_halves() : kChunkColumns / group * planes() * scale_bytes) * kPanelRows;
  }
  [[nodiscard]] int chunk_bytes() const {
    return chunk_scale_bytes() + (has_strips() ? form.code_bytes() : chunk_words() * 4) * kPanelRows;
  }
  [[nodiscard]] size_t size_bytes() const {
    const auto chunks = ceil_div<size_t>(columns, kChunkColumns);
    return has_grid() ? chunks * chunk_bytes() : size_t{4} * kPanelRows * words() + chunks * chunk_scale_bytes();
  }
};

// Up to kPanelRows rows of a matrix, with codes and scales in their stored form.
struct Panel {
  PanelLayout layout;
  std::byte* data = nullptr;
  float global_scale = 1;
  int first_row = 0;
  int rows = 0;
};

// A row's share of one chunk of columns. The kernels reach a tile's rows from one pointer, at constant offsets.
struct InputChunk {
  float terms[kChunkColumns];  // as simd_terms-inl.h stores them
  // For weights with offsets: of all columns, at 1; of halves, from 2; of quarters, from 4; of eighths, from 8.
  float sums[16];
};

// Input rows, as [chunk][row].
struct PackedInputs {
  InputChunk* chunks = nullptr;
  int64_t rows = 0;

  [[nodiscard]] PackedInputs from(int row) const { return {chunks + row, rows}; }
  [[nodiscard]] InputChunk* chunk_at(int column) const { return chunks + column / kChunkColumns * rows; }
};

}  // namespace lockstep
