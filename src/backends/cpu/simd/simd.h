// The inner loops, compiled for several instruction sets. The best one that the processor has is chosen at run time.
#pragma once

#include <cmath>
#include <cstdint>

#include "backends/cpu/weights/panel.h"
#include "base/numbers.h"
#include "ops/tensor.h"

namespace lockstep {

inline constexpr int kStateTileColumns = 32;
inline constexpr int kSpanKeys = kSumStride;
inline constexpr int kSampleBlock = 64;

// One token's step for kStateTileColumns value columns of a DeltaNet head.
struct DeltaStep {
  const float* query;
  const float* key;
  const float* value;
  float decay;
  float strength;
};

// The running softmax of some queries, over spans of keys.
struct Softmax {
  float* weights;  // [query][kSpanKeys]: the span's scores, and then its weights
  float* leads;    // the largest score so far
  float* totals;   // of the weights
  float* sums;     // [query][width]: of the weighted values
  int width;

  [[nodiscard]] Softmax from(int64_t query) const {
    return {weights + query * kSpanKeys, leads + query, totals + query, sums + query * width, width};
  }
};

struct LogitScale {
  float lead;
  float scale;
  float bar = 0;
  float least = -HUGE_VALF;
};

struct SimdKernels {
  const char* target;

  // Writes the first row of `out`. Only affine weights and blocks need its sums, and their columns are a multiple
  // of 32.
  void (*pack_input)(const Bf16* in, int columns, bool with_sums, PackedInputs out);
  // sums[i * kSumStride + r] = input i . panel row r. As many bytes as the panel has are fetched from `ahead`
  // meanwhile.
  void (*multiply_panel)(const Panel& panel, PackedInputs in, int count, float* sums, const std::byte* ahead);
  // sums[i][row % 16][row / 16] += inputs[i] . that row of 128 by 128 weights, for each column in turn.
  void (*multiply_trellis)(TrellisForm form, const uint32_t* square, const float* inputs, int count, float* sums);
  // out[i][r] = bf16(sums[i * kSumStride + r]). If `gated`, that sum is a gate, and the second panel's is its up.
  void (*round_sums)(const float* sums, bool gated, RowsView out);

  void (*widen)(const Bf16* in, int count, float* out);
  void (*narrow)(const float* in, int count, Bf16* out);
  // In place, within 3 units in the last place. NaN stays NaN.
  void (*exp)(float* values, int count);
  void (*sigmoid)(float* values, int count);
  // 2^((logit - lead) * scale - bar) within 3e-7, for powers up to 0; 0 under 2^-100 or for a logit under `least`. NaN
  // stays NaN. It takes kSampleBlock logits, and gives the same bits on every instruction set.
  void (*weigh_logits)(const float* logits, const LogitScale& scale, float* weights);
  float (*dot)(const float* left, const float* right, int count);
  // values = bf16(fma(factor, added, values))
  void (*add_scaled)(const Bf16* added, float factor, int count, Bf16* values);
  // `state` is [key_width][kStateTileColumns].
  void (*delta_step)(const DeltaStep& step, int key_width, float* state, float* out);

  // scores[q * kSpanKeys + j] = queries[q] . keys[j]. The width is a multiple of 8, here and below.
  void (*score_keys)(const float* queries, int count, int width, const Bf16* const* keys, int seen, float* scores);
  // Turns the first `seen` scores into weights, and rescales what came before if one of them is a new lead.
  void (*weigh_span)(const Softmax& softmax, int count, int seen);
  // sums[q] += weights[q][j] * values[j], for j rising from `first` to `end`. A row from `ahead` is fetched for each.
  void (*add_values)(const Softmax& softmax, int count, const Bf16* const* values, int first, int end,
                     const Bf16* ahead);
};

const SimdKernels& simd();

}  // namespace lockstep
