// The arithmetic between a product's sums and its output, shared by every kernel that ends one.
#pragma once

#include "backends/cuda/matmul/product.h"
#include "backends/cuda/matmul/unpack.cuh"
#include "backends/cuda/primitives/float4.cuh"

namespace lockstep::cuda {

__device__ inline float gated(float gate, float up) { return silu(gate) * up; }

// One stream's term of the mix, which is rounded to bf16 before it is added.
__device__ inline float mix_product(float sum, float normed) { return sigmoid(sum) * normed; }

// Stores the sums of rows g and g + 8 of a tile. Not for a mix.
__device__ inline void store_sums(const Output& out, int token, int tile, int g, float upper, float lower) {
  const int column = tile * (out.kind == Output::Kind::kGated ? 8 : kTileRows) + g;
  const int64_t at = int64_t{token} * out.stride + column;
  if (column >= out.columns) return;
  const bool both = column + 8 < out.columns;
  if (out.kind == Output::Kind::kGated) {
    static_cast<Bf16*>(out.data)[at] = to_bf16(gated(upper, lower));
  } else if (out.kind == Output::Kind::kBf16) {
    static_cast<Bf16*>(out.data)[at] = to_bf16(upper);
    if (both) static_cast<Bf16*>(out.data)[at + 8] = to_bf16(lower);
  } else {
    static_cast<float*>(out.data)[at] = upper;
    if (both) static_cast<float*>(out.data)[at + 8] = lower;
  }
}

// One bank's slices of four packed rows, added in order; zeros if it is not `present`. No load waits for another.
__device__ inline float4 add_partials(const Partials& partials, int bank, int token, int row, bool present = true) {
  const int slice_stride = partials.tokens * partials.stride;
  const float* first = partials.data + bank * partials.slices * slice_stride + token * partials.stride + row;
  float4 slices[kMostSlices] = {};
#pragma unroll
  for (int slice = 0; slice < kMostSlices; ++slice) {
    if (present && slice < partials.slices)
      slices[slice] = *reinterpret_cast<const float4*>(first + slice * slice_stride);
  }
#pragma unroll
  for (int slice = 1; slice < kMostSlices; ++slice) slices[0] = plus(slices[0], slices[slice]);
  return slices[0];
}

}  // namespace lockstep::cuda
