// Products with EXL3's weights. A task makes one run of outputs, or a gate's and its up's, for a block of input rows,
// which it turns for itself.
#include <algorithm>

#include "backends/cpu/ops/linear.h"
#include "backends/cpu/simd/simd.h"
#include "backends/cpu/weights/matrix.h"

namespace lockstep {
namespace {

constexpr int kTrellisInputs = 48;
using TurnedRows = float[kTrellisInputs][kTurnedValues];

// Less its division by the root of 128.
template <int Distance = 1>
void turn_run(float* values) {
  for (int first = 0; first < kTurnedValues; first += 2 * Distance) {
    for (int at = first; at < first + Distance; ++at) {
      const float low = values[at];
      values[at] = low + values[at + Distance];
      values[at + Distance] = low - values[at + Distance];
    }
  }
  if constexpr (2 * Distance < kTurnedValues) turn_run<2 * Distance>(values);
}

void sum_run(const Product& product, const TrellisPart& part, int run, int first, int count, TurnedRows& out) {
  TurnedRows inputs;
  TurnedRows sums;
  std::fill_n(sums[0], count * kTurnedValues, 0.0F);
  float scales[kTurnedValues];
  for (int column = 0; column < part.columns; column += kTurnedValues) {
    const int columns = std::min(kTurnedValues, part.columns - column);
    std::transform(part.input_scales() + column, part.input_scales() + column + columns, scales, f16_to_float);
    for (int i = 0; i < count; ++i) {
      const Bf16* values = product.in.row(product.in_rows != nullptr ? product.in_rows[first + i] : first + i) + column;
      for (int at = 0; at < columns; ++at) inputs[i][at] = scales[at] * to_float(values[at]);
      std::fill(inputs[i] + columns, std::end(inputs[i]), 0.0F);
      turn_run(inputs[i]);
    }
    simd().multiply_trellis(part.form, part.square(run, column / kTurnedValues), inputs[0], count, sums[0]);
  }
  for (int at = 0; at < kTurnedValues; ++at)
    scales[at] = f16_to_float(part.output_scales()[run * kTurnedValues + at]) / kTurnedValues;
  for (int i = 0; i < count; ++i) {
    for (int at = 0; at < kTurnedValues; ++at) out[i][at] = sums[i][at % 16 * kRunTiles + at / 16];
    turn_run(out[i]);
    for (int at = 0; at < kTurnedValues; ++at) out[i][at] *= scales[at];
  }
}

void multiply_run(const Product& product, std::span<const TrellisPart> parts, int run, int first, int count) {
  TurnedRows sums[2];
  for (size_t half = 0; half < parts.size(); ++half) sum_run(product, parts[half], run, first, count, sums[half]);
  const int rows = std::min(kTurnedValues, parts[0].rows - run * kTurnedValues);
  const int first_row = parts[0].first_row + run * kTurnedValues;
  for (int i = 0; i < count; ++i) {
    if (product.rounded.empty()) {
      std::copy_n(sums[0][i], rows, product.sums[first + i] + first_row);
      continue;
    }
    for (int at = 0; at < rows; at += kPanelRows) {
      alignas(64) float both[kSumStride];
      for (size_t half = 0; half < parts.size(); ++half)
        std::copy_n(sums[half][i] + at, kPanelRows, both + half * kPanelRows);
      const int width = std::min(kPanelRows, rows - at);
      simd().round_sums(both, product.gated, {product.rounded.row(first + i) + first_row + at, 1, width, width});
    }
  }
}

}  // namespace

void multiply_trellises(ThreadPool& pool, const Product& product, std::span<const ExpertRows> groups) {
  const CpuMatrix& matrix = CpuMatrix::of(product.matrix);
  const size_t halves = product.gated ? 2 : 1;
  const int most_rows = std::ranges::max(groups, {}, &ExpertRows::count).count;
  const int blocks = ceil_div(most_rows, kTrellisInputs);
  const int64_t cycles = int64_t{8} * matrix.inputs() * (8 + std::min(most_rows, kTrellisInputs));
  for (size_t part = 0; part < matrix.trellises(0).size(); part += halves) {
    const int runs = matrix.trellises(0)[part].runs();
    pool.run(static_cast<int>(groups.size()) * blocks * runs, cycles, [&](int task, int /*thread*/) {
      const ExpertRows& group = groups[task / runs / blocks];
      const int first = task / runs % blocks * kTrellisInputs;
      if (first >= group.count) return;
      multiply_run(product, matrix.trellises(group.expert).subspan(part, halves), task % runs, group.first + first,
                   std::min(kTrellisInputs, group.count - first));
    });
  }
}

}  // namespace lockstep
