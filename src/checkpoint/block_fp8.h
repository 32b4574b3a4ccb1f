// Block FP8: E4M3 codes times one `weight_scale_inv` for each 128 x 128 block. No backend computes from it, and its
// values are not exact in bf16, so it is only fit for weights that make drafts.
#pragma once

#include <span>
#include <string>

#include "checkpoint/tensors.h"

namespace lockstep {

bool is_block_fp8(const TensorStore& tensors, const std::string& module);

// Checks and takes the matrix's tensors. Unless `out` is empty, it gets the rows * columns values, rounded.
void take_block_fp8(TensorStore& tensors, const std::string& module, int rows, int columns, std::span<Bf16> out);

}  // namespace lockstep
