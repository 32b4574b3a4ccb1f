// The ops of ops/backend.h, one file each. Their arguments have been checked.
#pragma once

#include "backends/cuda/context.h"

namespace lockstep::cuda {

void embed(Context& context, const Matrix& table, const Batch& batch, TokenField field, Rows out);
void gather(Context& context, Rows in, const int32_t* rows, int step, Rows out);
void norm(Context& context, const Norm& norm, Rows residual, Rows pending, Rows out);
void linear(Context& context, const Matrix& matrix, Rows in, Rows out);
void mlp(Context& context, const Mlp& mlp, Rows in, Rows out);
void experts(Context& context, const Experts& experts, const Batch& batch, Rows in, Rows out);
void hc_write(Context& context, const Streams& streams);
void hc_read(Context& context, const HyperConnection& connection, const Streams& streams, Rows out);

LayerBytes layer_bytes(const Ngram& layer);
void ngram(Context& context, const Ngram& layer, const Batch& batch, Rows projected, Rows streams);
LayerBytes layer_bytes(const DeltaNet& layer);
void deltanet(Context& context, const DeltaNet& layer, const Batch& batch, Rows projected, Rows out);
LayerBytes layer_bytes(const Attention& layer);
void attend(Context& context, const Attention& layer, const Batch& batch, Rows projected, Rows out);

void sample(Context& context, const Sampling& sampling, Rows logits);
void accept(Context& context, const Batch& batch, const Drawn* drawn, const Chain& chain);
void extend(Context& context, const Drawn* drawn, const Chain& chain);

}  // namespace lockstep::cuda
