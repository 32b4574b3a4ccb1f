// The ops of ops/backend.h, one file each. Their arguments have been checked.
#pragma once

#include "backends/cuda/context.h"

namespace lockstep::cuda {

void embed(Context& context, const Matrix& table, const Batch& batch, TokenField field, RowsView out);
void gather(Context& context, RowsView in, const int32_t* rows, int step, RowsView out);
void norm(Context& context, const Norm& norm, RowsView residual, RowsView pending, RowsView out);
void linear(Context& context, const Matrix& matrix, RowsView in, RowsView out);
void mlp(Context& context, const Mlp& mlp, RowsView in, RowsView out);
void experts(Context& context, const Experts& experts, const Batch& batch, RowsView in, RowsView out);
void hc_write(Context& context, const Residuals& streams);
void hc_read(Context& context, const HyperConnection& connection, const Residuals& streams, RowsView out);

LayerBytes layer_bytes(const Ngram& layer);
void ngram(Context& context, const Ngram& layer, const Batch& batch, RowsView projected, RowsView streams);
LayerBytes layer_bytes(const DeltaNet& layer);
void deltanet(Context& context, const DeltaNet& layer, const Batch& batch, RowsView projected, RowsView out);
LayerBytes layer_bytes(const Attention& layer);
void attend(Context& context, const Attention& layer, const Batch& batch, RowsView projected, RowsView out);

void sample(Context& context, const Sampling& sampling, RowsView logits);
void accept(Context& context, const Batch& batch, const Drawn* drawn, const Chain& chain);
void extend(Context& context, const Drawn* drawn, const Chain& chain);

}  // namespace lockstep::cuda
