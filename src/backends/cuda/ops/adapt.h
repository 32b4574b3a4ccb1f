#pragma once

#include "backends/cuda/matmul/product.h"

namespace lockstep::cuda {

// An MLP's first product, with the adapters' changes. A row without one gets the bits of the gated product.
void adapt_gate_up(Context& context, const Mlp& mlp, const Batch& batch, RowsView in, RowsView hidden);
// Its two steps, for a caller that launches the product beside others. It `has_ended` if a kernel since has waited
// for it.
Product ungated_product(Context& context, const Mlp& mlp, RowsView in, RowsView hidden);
void adapt_and_gate(Context& context, const Mlp& mlp, const RowInfo* rows, const Product& ungated, RowsView hidden,
                    bool has_ended);

struct ExpertOutputs;
// For up to eight rows: changes the shared expert's output, of which `in` is the input, and adds all experts' outputs.
void adapt_and_combine(Context& context, const Adaptation& adaptation, RowsView in, const ExpertOutputs& outputs);

}  // namespace lockstep::cuda
