// A task multiplies one panel of weights by one block of input rows. Each output is one chain of additions in column
// order, so neither the blocks nor the threads change a bit. Memory limits a few rows, and arithmetic many.
#include "backends/cpu/linear.h"

#include <algorithm>

#include "backends/cpu/matrix.h"
#include "backends/cpu/ops.h"
#include "backends/cpu/vectors.h"

namespace lockstep {
namespace {

constexpr int kBlockInputs = 96;  // enough to hide the decoding of a panel; their sums stay in the first cache

void multiply_block(const Product& product, const Panel& panel, int first, int count) {
  const float* in[kBlockInputs];
  alignas(64) float sums[kBlockInputs][kPanelRows];
  for (int i = 0; i < count; ++i)
    in[i] = product.in[product.in_rows != nullptr ? product.in_rows[first + i] : first + i];
  simd().multiply_panel(panel, product.matrix.columns(), in, count, &sums[0][0]);
  if (panel.global_scale != 1) scale_all(&sums[0][0], count * kPanelRows, panel.global_scale);
  for (int i = 0; i < count; ++i) {
    if (product.rounded.empty()) {
      std::copy_n(sums[i], panel.rows, product.sums[first + i] + panel.first_row);
    } else {
      narrow(sums[i], panel.rows, product.rounded.row(first + i) + panel.first_row);
    }
  }
}

}  // namespace

void multiply(ThreadPool& pool, const Product& product, std::span<const ExpertRows> groups) {
  if (groups.empty()) return;
  const CpuMatrix& matrix = CpuMatrix::of(product.matrix);
  const auto panels = static_cast<int>(matrix.panels(0).size());
  int most_rows = 0;
  for (const ExpertRows& group : groups) most_rows = std::max(most_rows, group.count);
  const int blocks = ceil_div(most_rows, kBlockInputs);
  const int64_t cycles = int64_t{matrix.columns()} * (8 + 2 * std::min(most_rows, kBlockInputs));
  pool.run(static_cast<int>(groups.size()) * blocks * panels, cycles, [&](int task, int /*thread*/) {
    const ExpertRows& group = groups[task / panels / blocks];
    const int first = task / panels % blocks * kBlockInputs;
    if (first >= group.count) return;
    multiply_block(product, matrix.panels(group.expert)[task % panels], group.first + first,
                   std::min(kBlockInputs, group.count - first));
  });
}

void multiply(ThreadPool& pool, const Product& product, int rows) {
  const ExpertRows all{0, 0, rows};
  multiply(pool, product, {&all, 1});
}

void widen_rows(ThreadPool& pool, Rows in, Grid<float> out) {
  pool.run(in.count, in.width / 2, [&](int row, int /*thread*/) { widen(in.row(row), in.width, out[row]); });
}

void activate_gated(ThreadPool& pool, Grid<float> sums, int rows) {
  const int width = sums.width / 2;
  pool.run(rows, int64_t{4} * width, [&](int row, int /*thread*/) {
    float* gates = sums[row];
    silu_all(gates, width);
    for (int at = 0; at < width; ++at) gates[at] = round_to_bf16(gates[at] * gates[width + at]);
  });
}

void cpu_linear(Workspace& work, const Matrix& matrix, Rows in, Rows out) {
  const Grid<float> inputs = work.take<float>(in.count, in.width);
  if (work.reserving) return;
  widen_rows(work.pool, in, inputs);
  multiply(work.pool, {.matrix = matrix, .in = inputs, .rounded = out}, in.count);
}

}  // namespace lockstep
