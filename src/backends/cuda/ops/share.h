// Rows whose columns the ranks make between them.
#pragma once

#include "backends/cuda/context.h"

namespace lockstep::cuda {

// Scratch for this rank's columns of `whole`; or `whole` itself, if it is not split.
RowsView own_columns(Context& context, const ColumnSplit& split, RowsView whole);
// Fills `whole` from those of all ranks. It does nothing if that is not split.
void share_columns(Context& context, const ColumnSplit& split, RowsView own, RowsView whole);

}  // namespace lockstep::cuda
