// One thread's part of a unit with group scales, and the order of its sums.
//
// The codes of each run are summed from zero on the tensor cores, and then sum = fma(scale, run's sum, sum), in rising
// order through a slice. After a unit's last run, the tensor cores add its biases times the sums of their inputs. A
// bias is cut into as many bf16 terms as hold it exactly, a product each. A sum of inputs is two terms, and so has 17
// bits.
#pragma once

#include <utility>

#include "backends/cuda/matmul/scaled_codes.cuh"
#include "backends/cuda/matmul/twin.h"

namespace lockstep::cuda {

// Thread 4 g + c gets the sum of token g's inputs in quarter c of a unit; with short runs, that of each of its halves.
class InputSums {
 public:
  // `inputs` are the quarter's, as `load_matrices` gives them.
  __device__ __forceinline__ void take(const ScaledLayout& layout, unsigned thread, int quarter,
                                       const uint32_t (&inputs)[4]) {
    const uint32_t one = unit_pair(layout);
    const bool is_odd = thread / 4 % 2 != 0;
    const bool parts = layout.has_short_runs();
    float sums[4] = {};
    multiply_add(sums, inputs, parts && is_odd ? 0 : one, parts && !is_odd ? 0 : one);
    if (static_cast<int>(thread % 4) != quarter) return;
    own_[0] = sums[0] + sums[2];
    own_[1] = sums[1] + sums[3];
  }

  // `row(quarter)` is where the thread points `load_matrices`.
  template <typename Row>
  __device__ __forceinline__ void take_unit(const ScaledLayout& layout, const Row& row) {
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      uint32_t inputs[4];
      load_matrices(inputs, row(quarter));
      take(layout, threadIdx.x, quarter, inputs);
    }
  }

  // The B operand of the biases' products.
  [[nodiscard]] __device__ uint32_t operand(int part) const {
    const float high = __uint_as_float(pack_bf16(0, own_[part]));
    return pack_bf16(high, own_[part] - high);
  }

 private:
  float own_[2] = {};
};

// Thread 4 g + c decodes those of quarter c, in rows g and g + 8.
class UnitFactors {
 public:
  __device__ __forceinline__ void load(const ScaledLayout& layout, SharedAddress unit, unsigned thread) {
    load_row<0>(layout.halves[0], unit, thread);
    load_row<1>(layout.halves[1], unit + layout.second_offset, thread);
  }

  // Of both rows, for one of the unit's `runs`. Only a short run's `part` of its quarter must be a constant.
  [[nodiscard]] __device__ __forceinline__ float2 scales(int runs, int quarter, int part) const {
    if (runs == 1) return {own_[0][0].scale, own_[0][1].scale};
    return {__shfl_sync(kWholeWarp, own_[part][0].scale, quarter, 4),
            __shfl_sync(kWholeWarp, own_[part][1].scale, quarter, 4)};
  }

  // Calls `multiply(upper, lower)` with the A operand of each product of a part's biases.
  template <typename Multiply>
  __device__ __forceinline__ void each_bias_term(const ScaledLayout& layout, int part, const Multiply& multiply) const {
    float rest[] = {own_[part][0].offset, own_[part][1].offset};
#pragma unroll
    for (int term = 0; term < kMostBiasTerms; ++term) {
      if (term == layout.bias_terms) break;
      const uint32_t twice[] = {pack_bf16(rest[0], rest[0]), pack_bf16(rest[1], rest[1])};
      multiply(twice[0], twice[1]);
      rest[0] -= high_float(twice[0]);
      rest[1] -= low_float(twice[1]);
    }
  }

 private:
  template <int Row>
  __device__ __forceinline__ void load_row(const HalfLayout& layout, SharedAddress half, unsigned thread) {
    const auto column = static_cast<int>(thread % 4) * kQuarterColumns;
    const SharedAddress record = half + layout.record_offset(static_cast<int>(thread / 4));
    own_[1][Row] = own_[0][Row] = load_factors(layout, record, column);
    if (layout.form.group < kQuarterColumns) own_[1][Row] = load_factors(layout, record, column + kQuarterColumns / 2);
  }

  GroupFactors own_[2][2];  // [16 columns of the quarter][row]
};

template <bool Held>
class UnitCodes {
 public:
  __device__ __forceinline__ UnitCodes(const ScaledLayout& layout, SharedAddress unit, unsigned thread)
      : upper_(layout.halves[0], unit, thread), lower_(layout.halves[1], unit + layout.second_offset, thread) {}

  // The A operands of a quarter's two steps.
  __device__ __forceinline__ void unpack(const ScaledLayout& layout, int quarter, uint32_t (&first)[4],
                                         uint32_t (&second)[4]) const {
    uint32_t upper[4];
    uint32_t lower[4];
    upper_.unpack(layout.halves[0], quarter, upper);
    lower_.unpack(layout.halves[1], quarter, lower);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      first[i] = (i % 2 == 0 ? upper : lower)[i / 2];
      second[i] = (i % 2 == 0 ? upper : lower)[2 + i / 2];
    }
  }

 private:
  RowCodes<Held> upper_;
  RowCodes<Held> lower_;
};

// `run` is as `multiply_add` leaves sums.
__device__ __forceinline__ void add_scaled(float (&sums)[4], float2 scales, const float (&run)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] = fmaf(i < 2 ? scales.x : scales.y, run[i], sums[i]);
}

// The layout, in a way that seems to depend on the unit. Else what every type needs of it would be worked out ahead of
// the caller's loop, and spill.
template <bool IsConstant>
__device__ __forceinline__ const ScaledLayout& read_anew(const ScaledLayout& layout, SharedAddress unit) {
  if constexpr (IsConstant) return layout;
  return (&layout)[unit >> 31];
}

// Calls `body.template operator()<IsConstant>(layout)`, with a constant if it is a usual one. The assembler keeps a
// chain of these tests together, so there is one jump into cold code. A tree or a switch has four.
template <Twin T, int Index = 0, typename Body>
__device__ __forceinline__ void with_layout(const ScaledLayout& layout, const Body& body) {
  if constexpr (Index == kUsualLayouts) {
    body.template operator()<false>(layout);
  } else {
    constexpr bool kIsLast = T == Twin::kSmall && Index + 1 == kSmallTwinLayouts;
    constexpr ScaledLayout kLayout = kUsualLayout<Index>;
    if (kIsLast || layout.usual == Index) return body.template operator()<true>(kLayout);
    if constexpr (!kIsLast) with_layout<T, Index + 1>(layout, body);
  }
}

}  // namespace lockstep::cuda
