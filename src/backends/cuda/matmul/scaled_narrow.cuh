// One unit of the narrow product, for weights with group scales.
#pragma once

#include "backends/cuda/matmul/scaled_unit.cuh"

namespace lockstep::cuda {

// `input` is where this thread's row of the unit's first matrix is, here and below.
__device__ __forceinline__ SharedAddress quarter_row(SharedAddress input, int quarter) {
  return (input ^ quarter % 2 * 64) + quarter / 2 * 128;
}

__device__ __forceinline__ void store_input_sums(const ScaledLayout& layout, SharedAddress input, SharedAddress to) {
  InputSums sums;
  sums.take_unit(layout, [&](int quarter) { return quarter_row(input, quarter); });
  store_shared(to, sums.operand(0));
  if (layout.has_short_runs()) store_shared(to + 128, sums.operand(1));
}

// With `HasSums`, `store_input_sums` has left them at `stored_sums`.
template <bool IsConstant, bool HasSums>
__device__ __forceinline__ void add_scaled_unit(float (&sums)[4], const ScaledLayout& layout, SharedAddress unit,
                                                SharedAddress input, SharedAddress stored_sums, unsigned thread) {
  const UnitCodes<IsConstant> codes(layout, unit, thread);
  UnitFactors factors;
  factors.load(layout, unit, thread);
  InputSums input_sums;
  float run[4] = {};
  const auto end_run = [&](int quarter, int part) {
    add_scaled(sums, factors.scales(layout.runs, quarter, part), run);
#pragma unroll
    for (float& sum : run) sum = 0;
  };
  const auto add_quarter = [&](int quarter) LOCKSTEP_INLINED {
    uint32_t tokens[4];
    load_matrices(tokens, quarter_row(input, quarter));
    uint32_t steps[2][4];
    codes.unpack(read_anew<IsConstant>(layout, unit + quarter), quarter, steps[0], steps[1]);
    multiply_add(run, steps[0], tokens[0], tokens[1]);
    if (layout.has_short_runs()) end_run(quarter, 0);
    multiply_add(run, steps[1], tokens[2], tokens[3]);
    if (layout.runs > 1 || quarter == 3) end_run(quarter, 1);
    if (!HasSums && layout.bias_terms > 0) input_sums.take(layout, thread, quarter, tokens);
  };
  if constexpr (IsConstant) {
    add_quarter(0);
    add_quarter(1);
    // Always true. Without a branch here the assembler works so far ahead that it spills.
    if (unit != 0) {
      add_quarter(2);
      add_quarter(3);
    }
  } else {
#pragma unroll 1
    for (int quarter = 0; quarter < 4; ++quarter) add_quarter(quarter);
  }
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    if (part == layout.biased_parts()) break;
    const uint32_t inputs = HasSums ? load_shared_word(stored_sums + 128 * part) : input_sums.operand(part);
    factors.each_bias_term(layout, part,
                           [&](uint32_t upper, uint32_t lower) { multiply_add_eight(sums, upper, lower, inputs); });
  }
}

}  // namespace lockstep::cuda
