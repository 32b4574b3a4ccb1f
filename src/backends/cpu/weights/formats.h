// The weight formats, as panels hold them.
#pragma once

#include <cstddef>
#include <vector>

#include "backends/cpu/weights/panel.h"
#include "checkpoint/source.h"

namespace lockstep {

// Throws an Error if the format does not suit the shape.
PanelLayout panel_layout(const MatrixSource& source);

// The weight that a code stands for, without a global scale. `code` may have arbitrary higher bits.
float weight_of(const PanelLayout& layout, uint32_t code, const std::byte* scale, const std::byte* bias);

// Copies part of a file, or makes part of a recipe.
void read_source(const ByteSource& source, size_t offset, size_t size_bytes, void* out);

std::vector<std::byte> read_row_blocks(const MatrixSource& source, int row);
// NVFP4 or MXFP4 in blocks, as the next two give them.
void read_fp4_blocks(const MatrixSource& source, int row, uint32_t* words, uint8_t* scales);

// Each takes one stored row, of any weights but blocks and those with zero points. F16 and F32 become bf16, and
// compressed scales are expanded, but for their exceptions.
void read_row_words(const MatrixSource& source, int row, uint32_t* words);
// The row's scales, then its biases.
void read_row_scales(const MatrixSource& source, int row, uint8_t* scales);

}  // namespace lockstep
