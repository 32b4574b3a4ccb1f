#pragma once

#include "backends/cpu/context.h"
#include "ops/ranks.h"

namespace lockstep {

// Rows whose columns the ranks make between them. Making it takes its scratch.
class SharedRows {
 public:
  // Without `own`, that is scratch too; or `whole` itself, if it is not split.
  SharedRows(Context& work, const ColumnSplit& split, RowsView whole, RowsView own = {});

  [[nodiscard]] RowsView own() const { return own_; }
  [[nodiscard]] RowsView whole() const { return whole_; }
  // Fills `whole` from the `own` of all ranks.
  void share() const;

 private:
  Context& work_;
  const ColumnSplit& split_;
  RowsView whole_;
  RowsView own_;
  Bf16* all_ = nullptr;
};

}  // namespace lockstep
