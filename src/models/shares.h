// Which rows of its matrices a rank takes.
#pragma once

#include <vector>

#include "checkpoint/source.h"
#include "ops/ranks.h"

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

}  // namespace lockstep
