// MLPs, and adapters' changes to them and to other products.
#include "backends/cpu/ops/adapt.h"

#include <algorithm>

#include "backends/cpu/ops/ops.h"
#include "backends/cpu/simd/simd.h"
#include "backends/cpu/simd/vectors.h"

namespace lockstep {
namespace {

int change_scratch(int inputs, int outputs) { return 2 * (inputs + kMostRank) + outputs; }

void add_change(const LowRank& change, const Bf16* in, int inputs, std::span<float> sums, float* scratch) {
  float* values = scratch;
  float* low = values + inputs;
  float* weights = low + kMostRank;
  widen(in, inputs, values);
  for (int rank = 0; rank < change.rank; ++rank) {
    widen(change.down + int64_t{rank} * inputs, inputs, weights);
    low[rank] = round_to_bf16(simd().dot(weights, values, inputs));
  }
  for (const Bf16* up = change.up; float& sum : sums) {
    widen(std::exchange(up, up + change.rank), change.rank, weights);
    sum += change.scale * simd().dot(weights, low, change.rank);
  }
}

void adapt_rows(ThreadPool& pool, const op::Adapt& call, Grid<float> scratch) {
  pool.run(call.in.count, int64_t{kRankStep} * (call.in.width + call.out.width), [&](int row, int thread) {
    const auto& [adaptation, batch, in, out] = call;
    for (int part = 0; part < adaptation.parts; ++part) {
      const LowRank change = adaptation.change(batch.rows[row].adapter, part);
      if (change.rank == 0) continue;
      const int count = adaptation.starts[part + 1] - adaptation.starts[part];
      Bf16* own = out.row(row) + adaptation.starts[part];
      widen(own, count, scratch[thread]);
      add_change(change, in.row(row), in.width, {scratch[thread], static_cast<size_t>(count)}, scratch[thread] + count);
      narrow(scratch[thread], count, own);
    }
  });
}

}  // namespace

MlpRun::MlpRun(Context& work, const Mlp& mlp, const Batch& batch, int rows)
    : work_(work), mlp_(mlp), batch_(batch), hidden_(work, mlp.hidden, work.take_rows(rows, mlp.down->inputs())) {
  if (!batch.adapts) return;
  sums_ = work.take<float>(rows, 2 * hidden_.own().width);
  const int widest = std::max({mlp.gate_up->inputs(), mlp.down->inputs(), mlp.down->outputs()});
  scratch_ = work.take_per_thread<float>(change_scratch(widest, widest));
}

// A changed row needs the gates' and ups' sums themselves, so that product is made again.
void MlpRun::run(InputChunk* room, RowsView in, RowsView out) const {
  ThreadPool& pool = work_.pool;
  const RowsView hidden = hidden_.own();
  multiply(pool, room, {.matrix = *mlp_.gate_up, .in = in, .rounded = hidden, .gated = true});
  if (const Adaptation& adaptation = *mlp_.gate_up_adaptation; adaptation.applies(batch_)) {
    multiply(pool, room, {.matrix = *mlp_.gate_up, .in = in, .sums = sums_});
    pool.run(in.count, int64_t{kRankStep} * (in.width + sums_.width), [&](int row, int thread) {
      const int adapter = batch_.rows[row].adapter;
      if (adaptation.change(adapter, 0).rank + adaptation.change(adapter, 1).rank == 0) return;
      const auto width = static_cast<size_t>(hidden.width);
      float* gates = sums_[row];
      for (int part = 0; part < 2; ++part) {
        if (const LowRank change = adaptation.change(adapter, part); change.rank > 0)
          add_change(change, in.row(row), in.width, {gates + part * width, width}, scratch_[thread]);
      }
      silu_all(gates, hidden.width);
      std::transform(gates, gates + width, gates + width, gates, std::multiplies());
      narrow(gates, hidden.width, hidden.row(row));
    });
  }
  hidden_.share();
  multiply(pool, room, {.matrix = *mlp_.down, .in = hidden_.whole(), .rounded = out});
  if (mlp_.down_adaptation->applies(batch_))
    adapt_rows(pool, {*mlp_.down_adaptation, batch_, hidden_.whole(), out}, scratch_);
}

void cpu_run(Context& work, const op::ApplyMlp& call) {
  const auto& [mlp, batch, in, out] = call;
  InputChunk* room = take_input_room(work, in.count, std::max(in.width, mlp.down->inputs()));
  const MlpRun run(work, mlp, batch, in.count);
  if (!work.reserving) run.run(room, in, out);
}

void cpu_run(Context& work, const op::Adapt& call) {
  const Grid<float> scratch = work.take_per_thread<float>(change_scratch(call.in.width, call.out.width));
  if (!work.reserving) adapt_rows(work.pool, call, scratch);
}

}  // namespace lockstep
