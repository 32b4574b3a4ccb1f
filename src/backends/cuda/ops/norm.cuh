// The write-back and the norm of a row, for the norm op and for hyper-connections.
//
// A thread adds the squares of eight columns in order, a warp adds 256 columns as a tree, and those groups are added in
// order, however many threads or rows the block has.
#pragma once

#include "backends/cuda/context.h"
#include "backends/cuda/primitives/arithmetic.cuh"

namespace lockstep::cuda {

constexpr int kNormGroupColumns = 256;

struct NormTask {
  RowsView values;     // [rows][streams * width]
  RowsView pending;    // may be empty
  const float* gates;  // null: ones
  const float* weight;
  float epsilon;
  int streams;
  int width;
  RowsView written;  // gets the values with what was pending
  RowsView normed;
  bool releases_early = false;

  [[nodiscard]] LOCKSTEP_HOST_DEVICE int groups() const { return ceil_div(width, kNormGroupColumns); }
};

// Adds what is pending to a thread's eight values, and gives the sum of the squares over the warp.
__device__ inline float write_back(uint4& values, uint4 pending, float gate, bool counts = true) {
  values = Octet::unpack(values).plus(gate, Octet::unpack(pending)).pack();
  return warp_sum(counts ? Octet::unpack(values).add_squares(0) : 0);
}

__device__ inline float norm_factor(const NormTask& task, float squares) {
  return rsqrtf(fmaf(squares, hardware_reciprocal(static_cast<float>(task.width)), task.epsilon));
}

__device__ inline uint4 normed(uint4 values, float factor, const Octet& weights) {
  Octet result = Octet::unpack(values);
#pragma unroll
  for (int i = 0; i < 8; ++i) result.at[i] = result.at[i] * factor * weights.at[i];
  return result.pack();
}

// A block for each row and stream.
void launch_norm(Context& context, const NormTask& task);

}  // namespace lockstep::cuda
