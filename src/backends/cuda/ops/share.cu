#include "backends/cuda/ops/share.h"

#include "backends/cuda/launch.cuh"
#include "backends/cuda/ops/ops.h"

namespace lockstep::cuda {
namespace {

// A thread moves eight columns.
struct JoinColumns : Kernel {
  static constexpr int kThreads = 64;
  ColumnSplit split;
  RowsView gathered;  // the first rank's
  size_t sent;
  RowsView out;

  [[nodiscard]] Footprint footprint() const { return {.writes = {out}}; }

  __device__ void run(Turn turn) const {
    const auto row = static_cast<int>(blockIdx.x);
    const auto column = static_cast<int>(blockIdx.y * kThreads + threadIdx.x) * 8;
    const Bf16* from = gathered.row(row) + split.find(column < out.width ? column : 0, sent);
    turn.wait();
    if (column < out.width) *reinterpret_cast<uint4*>(out.row(row) + column) = *reinterpret_cast<const uint4*>(from);
  }
};

}  // namespace

RowsView own_columns(Context& context, const ColumnSplit& split, RowsView whole) {
  return split.is_split() ? context.scratch_rows(whole.count, split.widest()).columns(0, split.own()) : whole;
}

void share_columns(Context& context, const ColumnSplit& split, RowsView own, RowsView whole) {
  if (!split.is_split()) return;
  RowsView gathered = own.columns(0, split.widest());
  const size_t sent = ColumnSplit::sent_values(gathered);
  auto* all = context.scratch<Bf16>(sent * split.place.ranks);
  if (split.place.exchange != nullptr && !context.sizing()) {
    split.place.exchange->gather(own.data, all, sent * sizeof(Bf16));
    gathered.data = all;
  }
  launch(context, JoinColumns{{}, split, gathered, sent, whole},
         dim3(whole.count, ceil_div(whole.width / 8, JoinColumns::kThreads)));
}

void run(Context& context, const op::Share& call) { share_columns(context, call.split, call.in, call.out); }

}  // namespace lockstep::cuda
