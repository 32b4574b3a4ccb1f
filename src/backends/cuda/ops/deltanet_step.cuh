// The arithmetic of one DeltaNet row and the layout of a lane's state. Both paths of the op are built from these
// functions alone, which is why they give the same bits.
#pragma once

#include "backends/cuda/launch.cuh"
#include "backends/cuda/primitives/float4.cuh"
#include "ops/batch.h"
#include "ops/weights.h"

namespace lockstep::cuda::delta_net {

inline constexpr int kWidth = 128;                     // narrower heads are padded with zeros
inline constexpr int kHistory = kConvolutionTaps - 1;  // raw rows that a slot keeps
inline constexpr int kWarpColumns = 16;                // of the state
inline constexpr int kHeadWarps = kWidth / kWarpColumns;
inline constexpr int kStateBytes = kWidth * kWidth * sizeof(float);

// The vectors of a head in a projected row. The first three pass through the convolution.
enum Part : int { kQuery, kKey, kValue, kGate };
inline constexpr int kConvolved = 3;

// A slot holds, for each value head, its state and then the last raw rows of its query, key and value. Heads that
// share a key each keep a copy, so that no block reads what another one writes.
inline constexpr int kHeadBytes = kStateBytes + kHistory * kConvolved * kWidth * sizeof(Bf16);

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

  [[nodiscard]] __device__ std::byte* head_in(int slot, int head) const {
    return batch.memory.slots + slot * batch.memory.slot_bytes + offset.slot + size_t{kHeadBytes} * head;
  }
  [[nodiscard]] __device__ Bf16* history_in(int slot, int head) const {
    return reinterpret_cast<Bf16*>(head_in(slot, head) + kStateBytes);
  }
  [[nodiscard]] __device__ Bf16* log_row(int row) const {
    return reinterpret_cast<Bf16*>(batch.memory.log + row * batch.memory.log_row_bytes + offset.log_row);
  }
};

// The window kernel takes such a segment only through its first kHistory rows. The prompt kernels take the rest, and so
// meet no pending row, no log and no raw row from an earlier pass.
__device__ inline bool is_prompt(const Segment& segment) {
  return segment.rows > 24 && segment.committed_rows == segment.rows;
}

struct alignas(16) Gates {
  float decay;
  float strength;
  int32_t snapshot_slot;
};

// `rate` is exp(A_log).
__device__ inline Gates gates_of(Bf16 a, Bf16 b, float rate, float dt_bias, int32_t snapshot_slot) {
  const float x = to_float(a) + dt_bias;
  const float softplus = x > 20 ? x : log1pf(expf(x));
  return {expf(-rate * softplus), sigmoid(to_float(b)), snapshot_slot};
}

// A warp makes one part of one row; a thread has four neighbouring channels, their taps and their last four raw rows.
__device__ inline float4 convolve(int part, const float4 (&taps)[4], const float4* raw, float query_scale) {
  const float4 x = convolved(taps, raw);
  if (part == kValue) return x;
  return scaled(x, rsqrtf(warp_sum(dot_of(x, x)) + 1e-6F) * (part == kQuery ? query_scale : 1.0F));
}

// A warp norms and gates one head of one row, four columns a thread.
__device__ inline uint2 gated_output(const Arguments& args, float4 output, float4 weight, float4 z) {
  const float mean = warp_sum(dot_of(output, output)) * hardware_reciprocal(static_cast<float>(args.value_width));
  const float4 normed = times(scaled(output, rsqrtf(mean + args.epsilon)), weight);
  const float4 gate = {sigmoid(z.x), sigmoid(z.y), sigmoid(z.z), sigmoid(z.w)};
  return narrowed(times(normed, args.sigmoid_gate ? gate : times(gate, z)));
}

// A thread's sixteen values of a key or a query.
struct Slice {
  float values[16];

  __device__ explicit Slice(const float* vector) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 four = reinterpret_cast<const float4*>(vector)[i * 8 + threadIdx.x % 32 / 4];
      values[4 * i] = four.x;
      values[4 * i + 1] = four.y;
      values[4 * i + 2] = four.z;
      values[4 * i + 3] = four.w;
    }
  }
};

// A thread's part of a head's state: a slice of four columns. Eight threads share those columns, and each answers for
// one of them (two threads a column). It keeps column `own ^ c` at index c, so that sums and corrections cross threads
// with fixed register names and no selects.
class State {
 public:
  // `warp` counts within the head.
  __device__ static int own_column(int warp) {
    return warp * kWarpColumns + static_cast<int>(threadIdx.x % 4 * 4 + threadIdx.x / 4 % 4);
  }
  __device__ static bool writes_output() { return threadIdx.x % 32 < 16; }

  __device__ void load(const std::byte* head, int warp, bool zeros) {
    const float4* from = reinterpret_cast<const float4*>(head) + warp * 16 * 32 + threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float4 four = zeros ? float4{} : from[i * 32];
      values_[i][0] = four.x;
      values_[i][1] = four.y;
      values_[i][2] = four.z;
      values_[i][3] = four.w;
    }
  }

  __device__ void store(std::byte* head, int warp) const {
    float4* to = reinterpret_cast<float4*>(head) + warp * 16 * 32 + threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 16; ++i) to[i * 32] = {values_[i][0], values_[i][1], values_[i][2], values_[i][3]};
  }

  // The own column's product with a vector: each thread's slice in rising order, then a fixed tree over the threads.
  [[nodiscard]] __device__ float read(const Slice& vector) const {
    float sums[4];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        sums[c] = i == 0 ? values_[i][c] * vector.values[i] : fmaf(values_[i][c], vector.values[i], sums[c]);
      }
    }
    const float half = (sums[0] + exchange(sums[1], 4)) + (exchange(sums[2], 8) + exchange(sums[3], 12));
    return half + exchange(half, 16);
  }

  struct Correction {
    float columns[4];
  };

  [[nodiscard]] __device__ Correction correction(const Slice& key, float value, const Gates& gates) const {
    const float own = gates.strength * fmaf(-gates.decay, read(key), value);
    return {{own, exchange(own, 4), exchange(own, 8), exchange(own, 12)}};
  }

  __device__ void update(const Slice& key, float decay, const Correction& correction) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
#pragma unroll
      for (int c = 0; c < 4; ++c) values_[i][c] = fmaf(key.values[i], correction.columns[c], decay * values_[i][c]);
    }
  }

 private:
  float values_[16][4];
};

}  // namespace lockstep::cuda::delta_net
