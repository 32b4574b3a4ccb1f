// The inner loop of the narrow product, for weights with group scales.
#pragma once

#include <utility>

#include "backends/cuda/matmul/scaled_unpack.cuh"
#include "backends/cuda/weights/usual_layouts.h"

namespace lockstep::cuda {

struct ScaledStage {
  SharedAddress units;
  SharedAddress input;  // this thread's row of the first matrix
  int count;
  float sums[4];

  template <bool IsConstant>
  __device__ __forceinline__ void add(const ScaledLayout& given) {
#pragma unroll 1
    for (; count > 0; --count, input += 2 * kScaledUnitColumns) {
      const ScaledLayout& layout = IsConstant ? given : read_anew(given, units);
      ScaledUnit unit(layout, units);
      with_runs(layout, [&]<int Runs, bool Biased>() {
        const auto add_half = [&](int half, int held) {
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            uint32_t tokens[4];
            load_matrices(tokens, (input ^ i * 64) + half * 128);
            unit.add(sums, 2 * held + i, unit.quarter<Runs, Biased>(2 * half + i), tokens);
          }
        };
        if constexpr (IsConstant) {
          add_half(0, 0);
          add_half(1, 1);
        } else {
          // Unrolled, this would spill.
#pragma unroll 1
          for (int half = 0; half < 2; ++half, unit.drop_two_quarters()) add_half(half, 0);
        }
      });
      units += layout.unit_bytes();
    }
  }

  template <int Index>
  __device__ __forceinline__ bool add_usual() {
    constexpr ScaledLayout kLayout = kUsualLayout<Index>;
    add<true>(kLayout);
    return true;
  }

  template <int... Index>
  __device__ __forceinline__ bool add_if_usual(int usual, std::integer_sequence<int, Index...> /*all*/) {
    return ((usual == Index && add_usual<Index>()) || ...);
  }
};

// One copy serves all the kernels of a file. `usual` is the layout's.
__device__ __attribute__((noinline)) inline float4 add_scaled_units(const ScaledLayout* layout, int usual,
                                                                    SharedAddress units, int count, SharedAddress input,
                                                                    float4 sums) {
  ScaledStage stage{units, input, count, {sums.x, sums.y, sums.z, sums.w}};
  if (!stage.add_if_usual(usual, std::make_integer_sequence<int, kUsualLayouts>())) stage.add<false>(*layout);
  return {stage.sums[0], stage.sums[1], stage.sums[2], stage.sums[3]};
}

}  // namespace lockstep::cuda
