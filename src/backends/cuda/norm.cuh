// The write-back and the norm of a few rows by one block, for the norm op and for hyper-connections.
//
// A thread adds the squares of eight columns in order, a warp adds 256 columns as a tree, and those groups are added in
// order, however many threads or rows the block has.
#pragma once

#include "backends/cuda/arithmetic.cuh"
#include "backends/cuda/context.h"

namespace lockstep::cuda {

constexpr int kNormThreads = 320;  // a thread for each eight columns at the published width
constexpr int kNormGroupColumns = 256;

struct NormTask {
  Rows values;         // [rows][streams * width]
  Rows pending;        // may be empty
  const float* gates;  // null: ones
  const float* weight;
  float epsilon;
  int streams;
  int width;
  Rows written;  // gets the values with what was pending
  Rows normed;

  [[nodiscard]] LOCKSTEP_HOST_DEVICE int groups() const { return ceil_div(width, kNormGroupColumns); }
};

// The rows that a block works on, and its shared memory for them.
struct NormShare {
  int stream;
  int first_row;
  int rows;
  bool publishes;  // whether it writes `written` and `normed`
  unsigned char* staged;
  int staged_stride;
  float* group_sums;  // [rows][groups]
};

// Weights come from main memory, so a thread asks for its first ones before the kernel's wait.
__device__ inline Octet first_norm_weights(const NormTask& task, int stream) {
  const int column = thread_index() * 8;
  return column < task.width ? Octet::load(task.weight + stream * task.width + column) : Octet{};
}

// Leaves the normed rows in `share.staged`. `Batch` rows are in flight at once.
template <int Batch>
__device__ inline void normalize(const NormTask& task, const NormShare& share, Octet weights) {
  const int offset = share.stream * task.width;
  for (int group = warp_index(); group < task.groups(); group += kNormThreads / 32) {
    const int column = group * kNormGroupColumns + thread_in_warp() * 8;
    for (int first = 0; first < share.rows; first += Batch) {
      uint4 values[Batch] = {};
      uint4 pending[Batch] = {};
      float gates[Batch] = {};
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        const int row = share.first_row + first + i;
        if (column >= task.width || first + i >= share.rows) continue;
        values[i] = *reinterpret_cast<const uint4*>(task.values.row(row) + offset + column);
        if (task.pending.empty()) continue;
        pending[i] = *reinterpret_cast<const uint4*>(task.pending.row(row) + column);
        gates[i] = task.gates != nullptr ? task.gates[row * task.streams + share.stream] : 1;
      }
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        if (first + i >= share.rows) break;
        if (!task.pending.empty()) {
          values[i] = Octet::unpack(values[i]).plus(gates[i], Octet::unpack(pending[i])).pack();
        }
        if (column < task.width) {
          *reinterpret_cast<uint4*>(share.staged + (first + i) * share.staged_stride + 2 * column) = values[i];
        }
        const float squares = warp_sum(Octet::unpack(values[i]).add_squares(0));
        if (thread_in_warp() == 0) share.group_sums[(first + i) * task.groups() + group] = squares;
      }
    }
  }
  __syncthreads();

  // Thread r of each warp finds row r's factor.
  float squares = 0;
  const float* sums = share.group_sums + min(thread_in_warp(), share.rows - 1) * task.groups();
#pragma unroll 5
  for (int group = 0; group < task.groups(); ++group) squares += sums[group];
  const float factors = rsqrtf(squares / static_cast<float>(task.width) + task.epsilon);

  for (int group = warp_index(); group < task.groups(); group += kNormThreads / 32) {
    const int column = group * kNormGroupColumns + thread_in_warp() * 8;
    if (group != warp_index() && column < task.width) weights = Octet::load(task.weight + offset + column);
    for (int i = 0; i < share.rows; ++i) {
      const float factor = __shfl_sync(kWholeWarp, factors, i);
      if (column >= task.width) continue;
      auto* staged = reinterpret_cast<uint4*>(share.staged + i * share.staged_stride + 2 * column);
      const uint4 values = *staged;
      Octet normed = Octet::unpack(values);
#pragma unroll
      for (int j = 0; j < 8; ++j) normed.at[j] = normed.at[j] * factor * weights.at[j];
      *staged = normed.pack();
      if (!share.publishes) continue;
      const int row = share.first_row + i;
      if (!task.pending.empty()) *reinterpret_cast<uint4*>(task.written.row(row) + offset + column) = values;
      normed.store(task.normed.row(row) + offset + column);
    }
  }
}

// A block for each row and stream.
void launch_norm(Context& context, const NormTask& task);

}  // namespace lockstep::cuda
