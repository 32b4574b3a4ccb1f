#include <algorithm>
#include <cmath>

#include "backends/cpu/ops/convolution.h"
#include "backends/cpu/ops/ops.h"
#include "backends/cpu/simd/simd.h"
#include "backends/cpu/simd/vectors.h"
#include "base/error.h"

namespace lockstep {
namespace {

// Writes a row's gated values, and their norm, which the convolution takes. `scratch` holds two streams.
void gate_ngram_values(const Ngram& layer, const Bf16* projected, const Bf16* streams, float* scratch, float* gated,
                       Bf16* normed) {
  const int width = layer.width;
  const int channels = layer.streams * width;
  float* key = scratch;
  float* query = scratch + width;
  for (int at = 0; at < channels; at += width) {
    widen(projected + at, width, key);
    normalize(key, width, layer.key_norm.weight.data<float>() + at, layer.key_norm.epsilon);
    widen(streams + at, width, query);
    normalize(query, width, layer.query_norm.weight.data<float>() + at, layer.query_norm.epsilon);
    const float score = simd().dot(key, query, width) / std::sqrt(static_cast<float>(width));
    const float root = score == 0 ? 0 : std::copysign(std::sqrt(std::max(std::abs(score), 1e-6F)), score);
    widen(projected + channels, width, gated + at);
    scale_all(gated + at, width, sigmoid(root));
    std::copy_n(gated + at, width, scratch);
    normalize(scratch, width, layer.convolution_norm.weight.data<float>() + at, layer.convolution_norm.epsilon);
    narrow(scratch, width, normed + at);
  }
}

}  // namespace

LayerBytes cpu_layer_bytes(const Ngram& layer) {
  if (layer.dilation < 1) fail("ngram: expected a dilation of 1 or more, found {}", layer.dilation);
  const int channels = layer.streams * layer.width;
  return {whole_layer_bytes(Convolution::slot_bytes(channels, layer.dilation)),
          whole_layer_bytes(Convolution::log_row_bytes(channels)), 0};
}

void cpu_run(Context& work, const op::AddNgram& call) {
  const auto& [layer, batch, projected, streams] = call;
  const int channels = streams.width;
  const Grid<float> gated = work.take<float>(batch.row_count, channels);
  const RowsView normed = work.take_rows(batch.row_count, channels);
  const Grid<float> scratch = work.take_per_thread<float>(channels + layer.width);
  if (work.reserving) return;

  work.pool.run(batch.row_count, int64_t{5} * channels, [&](int row, int thread) {
    if (batch.rows[row].segment == kNone) return;
    gate_ngram_values(layer, projected.row(row), streams.row(row), scratch[thread], gated[row], normed.row(row));
  });
  const Convolution convolution(batch, layer.offset, normed, layer.dilation);
  work.pool.run(batch.row_count, int64_t{8} * channels, [&](int row, int thread) {
    if (batch.rows[row].segment == kNone) return;
    float* sums = scratch[thread];
    convolution.apply(layer.convolution.data<float>(), batch.segments[batch.rows[row].segment], row, sums);
    Bf16* values = streams.row(row);
    for (int at = 0; at < channels; ++at) sums[at] = to_float(values[at]) + (gated[row][at] + sums[at]);
    narrow(sums, channels, values);
  });
  work.pool.run(batch.segment_count, channels,
                [&](int segment, int /*thread*/) { convolution.commit(batch.segments[segment]); });
}

}  // namespace lockstep
