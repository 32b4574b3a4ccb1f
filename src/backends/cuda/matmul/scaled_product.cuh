// The product of a matrix with group scales, for any number of rows.
#pragma once

#include "backends/cuda/matmul/wide.cuh"

namespace lockstep::cuda {

// `tokens` is how many rows a block should take, or the most in a group.
void launch_scaled(Context& context, WideTask task, int tokens);

}  // namespace lockstep::cuda
