#include "models/shares.h"

#include "base/error.h"

namespace lockstep {

ColumnSplit split_columns(const RankPlace& place, int width, int step) {
  ColumnSplit split{.place = place, .width = width};
  const int steps = width % kRowAlignment == 0 ? ceil_div(width, step) : 1;
  const int shares = std::min(place.ranks, steps);
  const auto start = [&](int share) { return std::min(ceil_div(share * steps, shares) * step, width); };
  for (int rank = 0; rank < place.ranks; ++rank) {
    const int share = rank * shares / place.ranks;
    split.starts[rank] = start(share);
    split.counts[rank] = (share + 1 == shares ? width : start(share + 1)) - start(share);
  }
  return split;
}

RowShare::RowShare(const RankPlace& place, const Batch& batch) : count_(batch.row_count) {
  constexpr int kLeastRows = 512;
  constexpr int kLeastSegmentRows = 64;  // more than a window has
  if (count_ < kLeastRows || count_ < kLeastSegmentRows * batch.segment_count) return;
  place_ = place;
  each_ = ceil_div(count_, place.ranks);
  first_ = place.rank * each_;
  count_ = std::min(each_, count_ - first_);
}

Batch RowShare::own(Batch whole) const {
  whole.rows += first_;
  whole.row_count = count_;
  return whole;
}

Residuals RowShare::own(const Residuals& whole, int streams) const {
  return {own(whole.values), own(whole.pending), whole.gates + ptrdiff_t{first_} * streams, whole.gated};
}

void RowShare::gather(Ops& ops, RowsView whole) const {
  if (!is_split()) return;
  const int part = each_ * whole.stride;
  const int all = part * place_.ranks;
  const ColumnSplit split = split_columns(place_, all, part);
  ops.run(op::Share{split, {whole.row(first_), 1, part, part}, {whole.data, 1, all, all}});
}

MatrixSource cut_rows(MatrixSource whole, RowRun run) {
  if (whole.format == WeightFormat::kTrellis && run.first % kTurnedValues != 0)
    fail("{}: EXL3 is split at multiples of {} rows, not at {}", whole.name, kTurnedValues, run.first);
  whole.rows_before = run.first;
  whole.rows_after = whole.rows - run.first - run.count;
  whole.rows = run.count;
  return whole;
}

std::vector<float> cut_values(const std::vector<float>& whole, const std::vector<RowRun>& runs, int each) {
  std::vector<float> own;
  for (const RowRun& run : runs) {
    const auto first = whole.begin() + ptrdiff_t{run.first} * each;
    own.insert(own.end(), first, first + ptrdiff_t{run.count} * each);
  }
  return own;
}

}  // namespace lockstep
