// Which rows of its matrices, and of a pass, a rank takes.
#pragma once

#include <vector>

#include "checkpoint/source.h"
#include "ops/ops.h"

namespace lockstep {

struct RowRun {
  int first = 0;
  int count = 0;
};

// One of `ways` equal shares of a mixer's heads. Heads that are fewer than the shares are repeated.
struct HeadShare {
  int ways = 1;
  int way = 0;

  // `outer` heads each use one of `inner` others.
  [[nodiscard]] bool suits(int outer, int inner) const {
    return outer % ways == 0 && (inner % ways == 0 || ways % inner == 0);
  }
  [[nodiscard]] int own(int heads) const { return std::max(heads / ways, 1); }
  // Of heads that have `width` rows each, from row `first` on.
  [[nodiscard]] RowRun rows(int heads, int width, int first = 0) const {
    return {first + way * heads / ways * width, own(heads) * width};
  }
};

// Cuts at multiples of `step`, into shares that are as even as can be. With too few steps, ranks repeat a share.
ColumnSplit split_columns(const RankPlace& place, int width, int step);
inline RowRun own_rows(const ColumnSplit& split) {
  return {split.starts[split.place.rank], split.counts[split.place.rank]};
}

MatrixSource cut_rows(MatrixSource whole, RowRun run);
// Of things that are `each` values long.
std::vector<float> cut_values(const std::vector<float>& whole, const std::vector<RowRun>& runs, int each = 1);

// Which rows of a pass a rank takes through the matrices that every rank holds whole. They divide those of a long
// prompt. In any other pass that would not pay for the exchanges, so each takes all.
class RowShare {
 public:
  RowShare(const RankPlace& place, const Batch& batch);
  explicit RowShare(const Batch& batch) : count_(batch.row_count) {}

  [[nodiscard]] bool is_split() const { return place_.ranks > 1; }
  [[nodiscard]] RowsView own(RowsView whole) const { return whole.empty() ? whole : whole.run(first_, count_); }
  // Only for its rows' adapters.
  [[nodiscard]] Batch own(Batch whole) const;
  [[nodiscard]] Residuals own(const Residuals& whole, int streams) const;
  // Fills in the other ranks' rows. There must be room for a multiple of the ranks.
  void gather(Ops& ops, RowsView whole) const;

 private:
  RankPlace place_;
  int each_ = 0;
  int first_ = 0;
  int count_;
};

}  // namespace lockstep
