// The transforms on both sides of a product with EXL3's weights, and what its two kernels share.
#pragma once

#include "backends/cuda/launch.cuh"
#include "backends/cuda/matmul/product.h"
#include "backends/cuda/primitives/arithmetic.cuh"

namespace lockstep::cuda {

// Four neighbours of a run, for each thread of a warp.
struct RunShare {
  float at[4];

  __device__ static RunShare of_f16(uint2 bits) {
    const auto half = [](uint32_t word) { return f16_to_float(static_cast<uint16_t>(word)); };
    return {{half(bits.x), half(bits.x >> 16), half(bits.y), half(bits.y >> 16)}};
  }

  __device__ __forceinline__ void scale(const RunShare& by) {
#pragma unroll
    for (int i = 0; i < 4; ++i) at[i] *= by.at[i];
  }

  __device__ __forceinline__ void turn() {
    const float pairs[4] = {at[0] + at[1], at[0] - at[1], at[2] + at[3], at[2] - at[3]};
#pragma unroll
    for (int i = 0; i < 4; ++i) at[i] = i < 2 ? pairs[i] + pairs[i + 2] : pairs[i - 2] - pairs[i];
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const float sign = (threadIdx.x & distance) != 0 ? -1 : 1;
#pragma unroll
      for (float& value : at) value = fmaf(sign, value, __shfl_xor_sync(kWholeWarp, value, distance));
    }
#pragma unroll
    for (float& value : at) value *= kTurnScale;
  }
};

// Blocks of up to `tokens` tokens: groups, or consecutive rows.
struct TrellisTask {
  Product product;
  Groups groups;
  int tokens;
  uint2* turned;  // the inputs in F16: [part][row of the output][runs of inputs][32]

  struct Share {
    const std::byte* bank;
    int first;
    int count;

    [[nodiscard]] __device__ TrellisSlot slot(int part) const {
      return reinterpret_cast<const TrellisSlot*>(bank)[part];
    }
  };

  [[nodiscard]] LOCKSTEP_HOST_DEVICE bool is_grouped() const { return groups.list != nullptr; }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE int input_runs() const { return ceil_div(product.weights.columns, kTurnedValues); }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE int rows() const { return product.in.count * groups.pairs_per_row; }
  [[nodiscard]] int blocks() const { return is_grouped() ? groups.most : ceil_div(product.in.count, tokens); }

  [[nodiscard]] __device__ Share share_of(int block) const {
    const Group group =
        is_grouped() ? groups.list[block] : Group{0, block * tokens, min(tokens, product.in.count - block * tokens)};
    return {product.weights.unit_at(group.expert, 0, 0), group.first, group.count};
  }
  [[nodiscard]] __device__ int row_of(const Share& share, int token) const {
    return is_grouped() ? groups.pairs[share.first + token] : share.first + token;
  }
  [[nodiscard]] __device__ uint32_t first_run(int part, int row) const { return (part * rows() + row) * input_runs(); }
  // This thread's. The inputs' runs come first.
  [[nodiscard]] __device__ const uint2* own_scales(const Share& share, const TrellisSlot& slot, int run) const {
    return reinterpret_cast<const uint2*>(share.bank + slot.scales_offset(input_runs())) + run * 32 + thread_in_warp();
  }
  [[nodiscard]] __device__ RunShare scales_of(const Share& share, const TrellisSlot& slot, int run) const {
    return RunShare::of_f16(*own_scales(share, slot, run));
  }
};

// Each part has scales of its own, and so its own copy of the inputs. They are rounded to F16, as the format's own
// kernels do.
void turn_inputs(Context& context, const TrellisTask& task);

}  // namespace lockstep::cuda
