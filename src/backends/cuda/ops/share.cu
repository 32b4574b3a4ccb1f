#include "backends/cuda/ops/share.h"

#include "backends/cuda/launch.cuh"
#include "backends/cuda/ops/ops.h"

namespace lockstep::cuda {
namespace {

// A thread moves the same eight columns of a few rows.
struct JoinColumns : Kernel {
  static constexpr int kThreads = 256;
  static constexpr int kRows = 4;
  ColumnSplit split;
  RowsView gathered;  // the first rank's
  size_t sent;
  RowsView out;

  [[nodiscard]] Footprint footprint() const { return {.writes = {out}, .releases_early = true}; }

  __device__ void run(Turn turn) const {
    turn.release_early();
    const unsigned index = blockIdx.x * kThreads + threadIdx.x;
    const auto first = static_cast<int>(index / (out.width / 8) * kRows);
    const auto column = static_cast<int>(index % (out.width / 8) * 8);
    const Bf16* from = gathered.data + split.find(column, sent);
    compute_now(from);
    turn.wait();
    uint4 values[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      values[i] = *reinterpret_cast<const uint4*>(from + int64_t{min(first + i, out.count - 1)} * gathered.stride);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (first + i < out.count) *reinterpret_cast<uint4*>(out.row(first + i) + column) = values[i];
    }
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
         ceil_div(ceil_div(whole.count, JoinColumns::kRows) * (whole.width / 8), JoinColumns::kThreads));
}

void run(Context& context, const op::Share& call) {
  if (!call.is_in_place()) return share_columns(context, call.split, call.in, call.out);
  if (!context.sizing()) call.exchange_in_place();
}

}  // namespace lockstep::cuda
