// The ops of `Backend`, whose arguments are already checked.
#pragma once

#include "backends/cpu/context.h"
#include "ops/backend.h"

namespace lockstep {

void cpu_embed(Context& work, const Matrix& table, const Batch& batch, TokenField field, RowsView out);
void cpu_gather(Context& work, RowsView in, const int32_t* rows, int step, RowsView out);
void cpu_norm(Context& work, const Norm& norm, RowsView residual, RowsView pending, RowsView out);
void cpu_linear(Context& work, const Matrix& matrix, RowsView in, RowsView out);
void cpu_mlp(Context& work, const Mlp& mlp, RowsView in, RowsView out);
void cpu_experts(Context& work, const Experts& experts, const Batch& batch, RowsView in, RowsView out);
void cpu_hc_write(Context& work, const Residuals& streams);
void cpu_hc_read(Context& work, const HyperConnection& connection, const Residuals& streams, RowsView out);
void cpu_ngram(Context& work, const Ngram& layer, const Batch& batch, RowsView projected, RowsView streams);
void cpu_deltanet(Context& work, const DeltaNet& layer, const Batch& batch, RowsView projected, RowsView out);
void cpu_attend(Context& work, const Attention& layer, const Batch& batch, RowsView projected, RowsView out);
void cpu_accept(Context& work, const Batch& batch, const Drawn* drawn, const Chain& chain);
void cpu_extend(Context& work, const Drawn* drawn, const Chain& chain);

LayerBytes cpu_layer_bytes(const Ngram& layer);
LayerBytes cpu_layer_bytes(const DeltaNet& layer);
LayerBytes cpu_layer_bytes(const Attention& layer);

inline size_t whole_layer_bytes(size_t size_bytes) { return round_up<size_t>(size_bytes, 256); }

}  // namespace lockstep
