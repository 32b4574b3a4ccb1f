#pragma once

#include "backends/cuda/context.h"

namespace lockstep::cuda {

// An MLP's first product, with the adapters' changes. A row without one gets the bits of the gated product.
void adapt_gate_up(Context& context, const Mlp& mlp, const Batch& batch, RowsView in, RowsView hidden);

}  // namespace lockstep::cuda
