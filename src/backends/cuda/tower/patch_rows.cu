// The tower's ops that take each patch alone.
#include "backends/cuda/launch.cuh"
#include "backends/cuda/ops/ops.h"
#include "backends/cuda/primitives/arithmetic.cuh"

namespace lockstep::cuda {
namespace {

__device__ inline Octet added(const Octet& one, const Octet& other) { return one.plus(1, other); }

// Grid: patches.
struct CutPatches : Kernel {
  static constexpr int kThreads = kPatchValues / 8;
  op::CutPatches call;

  [[nodiscard]] Footprint footprint() const { return {.writes = {call.places, call.out}}; }

  __device__ void run(Turn turn) const {
    turn.wait();
    const auto row = static_cast<int>(blockIdx.x);
    Octet values;
#pragma unroll
    for (int i = 0; i < 8; ++i) values.at[i] = call.pixels.value(call.patches, row, 8 * thread_index() + i);
    values.store(call.out.row(row) + 8 * thread_index());
    for (int column = 8 * thread_index(); column < call.places.width; column += 8 * kThreads) {
#pragma unroll
      for (int i = 0; i < 8; ++i) values.at[i] = call.table.value(call.patches, row, column + i, call.places.width);
      values.store(call.places.row(row) + column);
    }
  }
};

// A warp takes a row.
struct AddAndCentre : Kernel {
  static constexpr int kThreads = 128;
  static constexpr int kChunks = 6;  // of 256 columns
  const float* weight;
  const float* bias;
  RowsView residual;
  RowsView pending;
  const float* pending_bias;
  RowsView out;

  [[nodiscard]] Footprint footprint() const { return {.writes = {residual, out}}; }

  __device__ void run(Turn turn) const {
    turn.wait();
    const int row = static_cast<int>(blockIdx.x) * (kThreads / 32) + warp_index();
    if (row >= out.count) return;
    const auto each_chunk = [&](auto work) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        if (const int column = (32 * chunk + thread_in_warp()) * 8; column < out.width) work(chunk, column);
      }
    };
    uint4 values[kChunks];
    float total = 0;
    each_chunk([&](int chunk, int column) {
      const Octet term = added(Octet::load(pending.row(row) + column), Octet::load(pending_bias + column));
      values[chunk] = added(Octet::load(residual.row(row) + column), term).pack();
      const Octet rounded = Octet::unpack(values[chunk]);
      for (const float value : rounded.at) total += value;
    });
    const float mean = warp_sum(total) / static_cast<float>(out.width);
    const auto centred = [&](int chunk) {
      Octet octet = Octet::unpack(values[chunk]);
      for (float& value : octet.at) value -= mean;
      return octet;
    };
    float squares = 0;
    each_chunk([&](int chunk, int /*column*/) { squares = centred(chunk).add_squares(squares); });
    const float factor = rsqrtf(warp_sum(squares) / static_cast<float>(out.width) + kLayerNormEpsilon);
    each_chunk([&](int chunk, int column) {
      *reinterpret_cast<uint4*>(residual.row(row) + column) = values[chunk];
      const Octet own = centred(chunk);
      const Octet weights = Octet::load(weight + column);
      Octet result = Octet::load(bias + column);
#pragma unroll
      for (int i = 0; i < 8; ++i) result.at[i] = fmaf(own.at[i] * factor, weights.at[i], result.at[i]);
      result.store(out.row(row) + column);
    });
  }
};

// Grid: runs of rows, runs of columns.
struct Activate : Kernel {
  static constexpr int kThreads = 64;
  static constexpr int kRows = 4;
  op::Activate call;

  [[nodiscard]] Footprint footprint() const { return {.writes = {call.out}}; }

  __device__ void run(Turn turn) const {
    turn.wait();
    const int column = static_cast<int>(blockIdx.y * kThreads + threadIdx.x) * 8;
    const int first = static_cast<int>(blockIdx.x) * kRows;
    if (column >= call.out.width) return;
    uint4 rows[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      rows[i] = *reinterpret_cast<const uint4*>(call.out.row(min(first + i, call.out.count - 1)) + column);
    const Octet bias = Octet::load(call.bias + column);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      Octet values = added(Octet::unpack(rows[i]), bias);
      if (call.activation == Activation::kTanhGelu) {
        for (float& value : values.at) value *= sigmoid(gelu_argument(value));
      } else if (call.activation == Activation::kExactGelu) {
        for (float& value : values.at) value *= erfcf(value * -0.70710678F) / 2;
      }
      if (first + i < call.out.count) values.store(call.out.row(first + i) + column);
    }
  }
};

// Grid: patches. A thread takes four pairs at a time. Values are turned by nothing.
struct TurnPatches : Kernel {
  static constexpr int kThreads = 160;
  int heads;
  int head_width;
  const float* frequencies;
  const float* bias;
  Patches patches;
  RowsView out;

  [[nodiscard]] Footprint footprint() const { return {.writes = {out}}; }

  __device__ void run(Turn turn) const {
    __shared__ float2 turns[kThreads];
    const auto row = static_cast<int>(blockIdx.x);
    const int half = head_width / 2;
    if (const int pair = thread_index(); pair < half) {
      const int place = pair < half / 2 ? patches.y(row) : patches.x(row);
      turns[pair] = cosine_sine(static_cast<float>(place) * frequencies[pair % (half / 2)]);
    }
    __syncthreads();
    turn.wait();
    for (int task = thread_index(); task < out.width / 8; task += kThreads) {
      const int head = small_quotient(task, half / 4);
      const int pair = 4 * task - head * half;
      const int column = head * head_width + pair;
      auto* firsts = reinterpret_cast<uint2*>(out.row(row) + column);
      auto* seconds = reinterpret_cast<uint2*>(out.row(row) + column + half);
      const uint2 one = *firsts;
      const uint2 other = *seconds;
      Octet values = Octet::unpack({one.x, one.y, other.x, other.y});
      const float4 first_bias = *reinterpret_cast<const float4*>(bias + column);
      const float4 second_bias = *reinterpret_cast<const float4*>(bias + column + half);
      values = added(values, {{first_bias.x, first_bias.y, first_bias.z, first_bias.w, second_bias.x, second_bias.y,
                               second_bias.z, second_bias.w}});
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (head >= 2 * heads) break;
        const float2 by = turns[pair + i];
        const float a = values.at[i];
        values.at[i] = fmaf(a, by.x, -(values.at[i + 4] * by.y));
        values.at[i + 4] = fmaf(values.at[i + 4], by.x, a * by.y);
      }
      const uint4 packed = values.pack();
      *firsts = {packed.x, packed.y};
      *seconds = {packed.z, packed.w};
    }
  }
};

}  // namespace

void run(Context& context, const op::CutPatches& call) { launch(context, CutPatches{{}, call}, call.out.count); }

void run(Context& context, const op::AddAndCentre& call) {
  const auto& [norm, residual, pending, pending_bias, out] = call;
  if (constexpr int kMost = 256 * AddAndCentre::kChunks; out.width > kMost)
    fail("the CUDA backend takes a tower up to {} wide, found {}: give --no-vision", kMost, out.width);
  launch(context,
         AddAndCentre{{}, norm.weight.data<float>(), norm.bias.data<float>(), residual, pending, pending_bias, out},
         ceil_div(out.count, AddAndCentre::kThreads / 32));
}

void run(Context& context, const op::Activate& call) {
  launch(context, Activate{{}, call},
         dim3(ceil_div(call.out.count, Activate::kRows), ceil_div(call.out.width / 8, Activate::kThreads)));
}

void run(Context& context, const op::TurnPatches& call) {
  const auto& [heads, bias, patches, out] = call;
  launch(context, TurnPatches{{}, heads.count, heads.width, heads.frequencies.data<float>(), bias, patches, out},
         out.count);
}

}  // namespace lockstep::cuda
