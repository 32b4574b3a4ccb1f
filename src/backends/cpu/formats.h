// The weight formats, as panels hold them.
#pragma once

#include <array>
#include <cstddef>

#include "checkpoint/source.h"

namespace lockstep {

struct RowLayout {
  int code_bits = 16;
  int group_columns = 0;  // that share a scale; 0 where there are no scales
  int words = 0;
  int scales = 0;
};
RowLayout row_layout(WeightFormat format, int columns);

// The value of each scale byte of NVFP4 or MXFP8.
const std::array<float, 256>& scale_table(WeightFormat format);

// Copies part of a file, or makes part of a recipe.
void read_source(const ByteSource& source, size_t offset, size_t size_bytes, void* out);

// Each takes one row. F16 and F32 become bf16, and compressed scales are expanded, but for their exceptions.
void read_row_words(const MatrixSource& source, int row, uint32_t* words);
void read_row_scales(const MatrixSource& source, int row, uint8_t* scales);

}  // namespace lockstep
