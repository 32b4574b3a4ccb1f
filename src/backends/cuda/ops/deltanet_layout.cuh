// What the DeltaNet kernels share: the layer's shape, a lane's state, and which kernel takes which rows.
#pragma once

#include "backends/cuda/launch.cuh"
#include "backends/cuda/ops/deltanet_chunk.cuh"
#include "ops/batch.h"
#include "ops/weights.h"

namespace lockstep::cuda::delta_net {

inline constexpr int kHistory = kConvolutionTaps - 1;  // raw rows that a slot keeps

// The vectors of a head in a projected row. The first three pass through the convolution.
enum Part : int { kQuery, kKey, kValue, kGate };
inline constexpr int kConvolved = 3;

// A slot holds this for each value head. Heads that share a key each keep a copy, so that no block reads what another
// one writes. The lane's position says how many rows the open chunk has; in the first chunk the state counts as zeros.
struct alignas(128) SavedHead {
  SavedState state;  // at the start of the open chunk
  Tile keys;
  Tile values;
  Step steps[kChunk];
  uint4 history[kHistory][kConvolved][kRowPieces];
};

struct Arguments {
  Batch batch;
  RowsView projected;
  RowsView out;
  LayerBytes offset;
  const float4* convolution;  // a channel's taps
  const float* a_log;
  const float* dt_bias;
  const float* norm;
  float epsilon;
  float query_scale;
  int key_heads;
  int value_heads;
  int key_width;
  int value_width;
  // A head's output starts so many columns on for each key head, and for each earlier head of its own key head.
  int key_head_step;
  int value_head_step;
  bool sigmoid_gate;
  bool splits_prompts;  // the prompt kernels follow the window kernel

  [[nodiscard]] __device__ int channels() const { return 2 * key_heads * key_width + value_heads * value_width; }
  [[nodiscard]] __device__ int key_head_of(int head) const { return head / (value_heads / key_heads); }
  [[nodiscard]] __device__ int width_of(int part) const { return part < kValue ? key_width : value_width; }
  // Where a part starts in a projected row or a log row.
  [[nodiscard]] __device__ int column_of(int part, int key_head, int head) const {
    if (part < kValue) return (part * key_heads + key_head) * key_width;
    return 2 * key_heads * key_width + ((part - kValue) * value_heads + head) * value_width;
  }
  // in_proj_a, which in_proj_b follows. A log row has them right after the channels, with no gate between.
  [[nodiscard]] __device__ int decay_column() const { return channels() + value_heads * value_width; }

  [[nodiscard]] __device__ SavedHead& head_in(int slot, int head) const {
    return reinterpret_cast<SavedHead*>(batch.memory.slots + slot * batch.memory.slot_bytes + offset.slot)[head];
  }
  [[nodiscard]] __device__ Bf16* log_row(int row) const {
    return reinterpret_cast<Bf16*>(batch.memory.log + row * batch.memory.log_row_bytes + offset.log_row);
  }
};

// The window kernel takes such a segment only through its leading rows. The prompt kernels take the rest, and so start
// at a chunk's start and meet no pending row, no log and no raw row from an earlier pass.
__device__ inline bool is_prompt(const Segment& segment) {
  return segment.rows >= 2 * kChunk && segment.committed_rows == segment.rows;
}

// At least a chunk's worth, so that no two of the prompt kernels' chunks start within the same kChunk rows of a pass.
__device__ inline int leading_rows(const Segment& segment) { return kChunk + (-segment.position & (kChunk - 1)); }

// `rate` is exp(A_log). A floor under the decay keeps the differences of its logarithms precise.
__device__ inline Step step_of(Bf16 a, Bf16 b, float rate, float dt_bias) {
  constexpr float kLeastLog = -64;
  const float x = to_float(a) + dt_bias;
  const float log_decay = -kLog2E * rate * (x > 20 ? x : log1pf(expf(x)));
  return {log_decay < kLeastLog ? kLeastLog : log_decay, sigmoid(to_float(b))};
}

// A warp makes one part of one row; a thread has four neighbouring channels, their taps and their last four raw rows.
__device__ inline uint2 convolve(int part, const float4 (&taps)[4], const float4* raw, float query_scale) {
  const float4 x = convolved(taps, raw);
  if (part == kValue) return narrowed(x);
  return narrowed(scaled(x, rsqrtf(warp_sum(dot_of(x, x)) + 1e-6F) * (part == kQuery ? query_scale : 1.0F)));
}

// A warp norms and gates one head of one row, four columns a thread.
__device__ inline uint2 gated_output(const Arguments& args, float4 output, float4 weight, float4 z) {
  const float mean = warp_sum(dot_of(output, output)) * hardware_reciprocal(static_cast<float>(args.value_width));
  const float4 normed = times(scaled(output, rsqrtf(mean + args.epsilon)), weight);
  const float4 gate = {sigmoid(z.x), sigmoid(z.y), sigmoid(z.z), sigmoid(z.w)};
  return narrowed(times(normed, args.sigmoid_gate ? gate : times(gate, z)));
}

}  // namespace lockstep::cuda::delta_net
