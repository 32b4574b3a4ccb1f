// The inner loops, compiled for several instruction sets. The best one that the processor has is chosen at run time.
#pragma once

#include <cstdint>

#include "base/numbers.h"
#include "checkpoint/source.h"

namespace lockstep {

inline constexpr int kPanelRows = 32;
inline constexpr int kStateTileColumns = 32;

// Up to kPanelRows rows of a matrix, interleaved so that a vector holds the same column of neighbouring rows.
struct Panel {
  WeightFormat format = WeightFormat::kBf16;  // or kNvfp4 or kMxfp8
  uint32_t* words = nullptr;                  // [words of a stored row][kPanelRows]
  uint8_t* scales = nullptr;                  // [scales of a stored row][kPanelRows]
  float global_scale = 1;
  int first_row = 0;
  int rows = 0;
};

// One token's step for kStateTileColumns value columns of a DeltaNet head.
struct DeltaStep {
  const float* query;
  const float* key;
  const float* value;
  float decay;
  float strength;
};

struct SimdKernels {
  const char* target;

  // sums[i][r] = in[i] . panel row r, without the global scale: one chain of additions, in column order.
  void (*multiply_panel)(const Panel& panel, int columns, const float* const* in, int count, float* sums);
  // In place, within 3 units in the last place. NaN stays NaN.
  void (*exp)(float* values, int count);
  void (*sigmoid)(float* values, int count);
  float (*dot)(const float* left, const float* right, int count);
  // values = bf16(fma(factor, added, values))
  void (*add_scaled)(const Bf16* added, float factor, int count, Bf16* values);
  // `state` is [key_width][kStateTileColumns].
  void (*delta_step)(const DeltaStep& step, int key_width, float* state, float* out);
  // scores[h][j] = queries[h] . keys[j]. The width is a multiple of 8, here and below.
  void (*score_keys)(const float* queries, int heads, int width, const Bf16* const* keys, int count, float* scores);
  // out[h] += weights[h][j] * (keys[j] + value_offset), for rising j.
  void (*add_values)(const float* weights, int heads, int width, const Bf16* const* keys, int value_offset, int count,
                     float* out);
};

const SimdKernels& simd();

}  // namespace lockstep
