#include <algorithm>
#include <cmath>
#include <numbers>

#include "backends/cpu/ops/ops.h"
#include "backends/cpu/simd/simd.h"
#include "backends/cpu/simd/vectors.h"

namespace lockstep {

void cpu_run(Context& work, const op::CutPatches& call) {
  if (work.reserving) return;
  work.pool.run(call.out.count, int64_t{40} * kPatchValues, [&](int row, int /*thread*/) {
    const auto& [pixels, table, patches, places, out] = call;
    for (int at = 0; at < out.width; ++at) out.row(row)[at] = to_bf16(pixels.value(patches, row, at));
    for (int at = 0; at < places.width; ++at)
      places.row(row)[at] = to_bf16(table.value(patches, row, at, places.width));
  });
}

void cpu_run(Context& work, const op::AddAndCentre& call) {
  const int width = call.out.width;
  const Grid<float> scratch = work.take_per_thread<float>(width);
  if (work.reserving) return;
  work.pool.run(call.out.count, int64_t{8} * width, [&](int row, int thread) {
    const auto& [norm, residual, pending, pending_bias, out] = call;
    float* values = scratch[thread];
    widen(residual.row(row), width, values);
    for (int at = 0; at < width; ++at) values[at] += to_float(pending.row(row)[at]) + pending_bias[at];
    narrow(values, width, residual.row(row));
    widen(residual.row(row), width, values);
    float total = 0;
    for (int at = 0; at < width; ++at) total += values[at];
    for (int at = 0; at < width; ++at) values[at] -= total / static_cast<float>(width);
    normalize(values, width, norm.weight.data<float>(), kLayerNormEpsilon);
    for (int at = 0; at < width; ++at) values[at] += norm.bias.data<float>()[at];
    narrow(values, width, out.row(row));
  });
}

// The form with tanh is a sigmoid's.
void cpu_run(Context& work, const op::Activate& call) {
  const int width = call.out.width;
  const Grid<float> scratch = work.take_per_thread<float>(2 * width);
  if (work.reserving) return;
  work.pool.run(call.out.count, int64_t{8} * width, [&](int row, int thread) {
    float* values = scratch[thread];
    float* shares = values + width;
    widen(call.out.row(row), width, values);
    for (int at = 0; at < width; ++at) values[at] += call.bias[at];
    if (call.activation == Activation::kTanhGelu) {
      std::transform(values, shares, shares, gelu_argument);
      simd().sigmoid(shares, width);
      for (int at = 0; at < width; ++at) values[at] *= shares[at];
    } else if (call.activation == Activation::kExactGelu) {
      for (int at = 0; at < width; ++at)
        values[at] *= static_cast<float>(std::erfc(-values[at] / std::numbers::sqrt2) / 2);
    }
    narrow(values, width, call.out.row(row));
  });
}

void cpu_run(Context& work, const op::TurnPatches& call) {
  const int width = call.out.width;
  const Grid<float> scratch = work.take_per_thread<float>(width);
  if (work.reserving) return;
  work.pool.run(call.out.count, int64_t{8} * width, [&](int row, int thread) {
    const auto& [heads, bias, patches, out] = call;
    const int half = heads.width / 2;
    float* values = scratch[thread];
    widen(out.row(row), width, values);
    for (int at = 0; at < width; ++at) values[at] += bias[at];
    for (int pair = 0; pair < half; ++pair) {
      const int place = pair < half / 2 ? patches.y(row) : patches.x(row);
      const double angle = static_cast<float>(place) * heads.frequencies.data<float>()[pair % (half / 2)];
      const auto cosine = static_cast<float>(std::cos(angle));
      const auto sine = static_cast<float>(std::sin(angle));
      for (int at = pair; at < 2 * heads.count * heads.width; at += heads.width) {
        const float a = values[at];
        values[at] = a * cosine - values[at + half] * sine;
        values[at + half] = values[at + half] * cosine + a * sine;
      }
    }
    narrow(values, width, out.row(row));
  });
}

// A task is a run of queries of one head.
void cpu_run(Context& work, const op::AttendPatches& call) {
  constexpr int kQueries = 24;
  const int width = call.heads.width;
  const int runs = ceil_div(call.out.count, kQueries);
  const Grid<float> scratch = work.take_per_thread<float>(kQueries * (2 * width + kSpanKeys + 2));
  if (work.reserving) return;
  work.pool.run(runs * call.heads.count, int64_t{2} * kQueries * call.turned.count * width, [&](int task, int thread) {
    const auto& [heads, turned, first, out] = call;
    const int column = task / runs * width;
    const int first_row = task % runs * kQueries;
    const int count = std::min(kQueries, out.count - first_row);
    float* sums = scratch[thread] + kQueries * kSpanKeys;
    float* queries = sums + kQueries * width;
    float* leads = queries + kQueries * width;
    const Softmax softmax{scratch[thread], leads, leads + kQueries, sums, width};
    for (int query = 0; query < count; ++query)
      widen(turned.row(first + first_row + query) + column, width, queries + query * width);
    std::fill_n(sums, count * width, 0.0F);
    std::fill_n(softmax.leads, count, -HUGE_VALF);
    std::fill_n(softmax.totals, count, 0.0F);
    for (int start = 0; start < turned.count; start += kSpanKeys) {
      const int seen = std::min(kSpanKeys, turned.count - start);
      const Bf16* listed[kSpanKeys];
      for (int at = 0; at < seen; ++at) listed[at] = turned.row(start + at) + out.width + column;
      simd().score_keys(queries, count, width, listed, seen, softmax.weights);
      simd().weigh_span(softmax, count, seen);
      for (int at = 0; at < seen; ++at) listed[at] += out.width;
      simd().add_values(softmax, count, listed, 0, seen, listed[0]);
    }
    for (int query = 0; query < count; ++query) {
      scale_all(sums + query * width, width, 1 / softmax.totals[query]);
      narrow(sums + query * width, width, out.row(first_row + query) + column);
    }
  });
}

}  // namespace lockstep
