// A task multiplies one panel of weights, or a gate's and its up's, by one block of input rows. The order of each
// output's sum follows from the matrix alone, so neither the blocks nor the threads change a bit.
#include "backends/cpu/ops/linear.h"

#include <algorithm>

#include "backends/cpu/ops/ops.h"
#include "backends/cpu/simd/simd.h"
#include "backends/cpu/weights/matrix.h"

namespace lockstep {
namespace {

// A block has enough inputs to hide the decoding of a panel, and if it can, few enough to stay in the second cache.
constexpr int kLeastBlockInputs = 48;
constexpr int kMostBlockInputs = 132;
constexpr int kBlockValues = 100'000;
constexpr int kTileInputs = 12;
// At least a chunk. It runs on into the next panel, which is nearly always the same thread's next.
constexpr int kAheadBytes = 8192;

int block_inputs(int rows, int columns) {
  const int most = std::clamp(kBlockValues / columns / kTileInputs * kTileInputs, kLeastBlockInputs, kMostBlockInputs);
  return round_up(ceil_div(rows, ceil_div(rows, most)), kTileInputs);
}

void multiply_block(const Product& product, PackedInputs in, std::span<const Panel> panels, int index, int first,
                    int count) {
  alignas(64) float sums[kMostBlockInputs * kSumStride];
  for (int half = 0; half < (product.gated ? 2 : 1); ++half) {
    const Panel& panel = panels[index + half * panels.size() / 2];
    simd().multiply_panel(panel, in.from(first), count, sums + half * kPanelRows, panel.data + kAheadBytes);
  }
  const Panel& panel = panels[index];
  if (product.rounded.empty()) {
    for (int i = 0; i < count; ++i) {
      std::copy_n(sums + i * kSumStride, panel.rows, product.sums[first + i] + panel.first_row);
    }
  } else {
    const RowsView out{product.rounded.row(first) + panel.first_row, count, panel.rows, product.rounded.stride};
    simd().round_sums(sums, product.gated, out);
  }
}

}  // namespace

InputChunk* take_input_room(Context& work, int rows, int columns) {
  return work.take<InputChunk>(rows, ceil_div(columns, kChunkColumns)).data;
}

void multiply(ThreadPool& pool, InputChunk* room, const Product& product, std::span<const ExpertRows> groups) {
  const int rows = groups.empty() ? 0 : groups.back().first + groups.back().count;
  if (rows == 0) return;
  const CpuMatrix& matrix = CpuMatrix::of(product.matrix);
  multiply_trellises(pool, product, groups);
  if (matrix.panels(0).empty()) return;
  const int columns = matrix.inputs();
  const PackedInputs in{room, rows};
  pool.run(rows, columns / 2, [&](int row, int /*thread*/) {
    const Bf16* values = product.in.row(product.in_rows != nullptr ? product.in_rows[row] : row);
    simd().pack_input(values, columns, matrix.has_biases(), in.from(row));
  });

  const int halves = product.gated ? 2 : 1;
  const int panels = static_cast<int>(matrix.panels(0).size()) / halves;
  const int most_rows = std::ranges::max(groups, {}, &ExpertRows::count).count;
  const int block = block_inputs(most_rows, columns);
  const int blocks = ceil_div(most_rows, block);
  const int64_t cycles = int64_t{halves} * columns * (8 + std::min(most_rows, block));
  pool.run(static_cast<int>(groups.size()) * blocks * panels, cycles, [&](int task, int /*thread*/) {
    const ExpertRows& group = groups[task / panels / blocks];
    const int first = task / panels % blocks * block;
    if (first >= group.count) return;
    multiply_block(product, in, matrix.panels(group.expert), task % panels, group.first + first,
                   std::min(block, group.count - first));
  });
}

void multiply(ThreadPool& pool, InputChunk* room, const Product& product) {
  const ExpertRows all{0, 0, product.in.count};
  multiply(pool, room, product, {&all, 1});
}

void cpu_run(Context& work, const op::Linear& call) {
  const auto& [matrix, in, out] = call;
  InputChunk* room = take_input_room(work, in.count, in.width);
  if (work.reserving) return;
  multiply(work.pool, room, {.matrix = matrix, .in = in, .rounded = out});
}

}  // namespace lockstep
