// The ops of `Backend`, whose arguments are already checked.
#pragma once

#include "backends/cpu/context.h"
#include "ops/backend.h"

namespace lockstep {

void cpu_embed(Workspace& work, const Matrix& table, const Batch& batch, TokenField field, Rows out);
void cpu_gather(Workspace& work, Rows in, const int32_t* rows, int step, Rows out);
void cpu_norm(Workspace& work, const Norm& norm, Rows residual, Rows pending, Rows out);
void cpu_linear(Workspace& work, const Matrix& matrix, Rows in, Rows out);
void cpu_mlp(Workspace& work, const Mlp& mlp, Rows in, Rows out);
void cpu_experts(Workspace& work, const Experts& experts, const Batch& batch, Rows in, Rows out);
void cpu_hc_write(Workspace& work, const Streams& streams);
void cpu_hc_read(Workspace& work, const HyperConnection& connection, const Streams& streams, Rows out);
void cpu_ngram(Workspace& work, const Ngram& layer, const Batch& batch, Rows projected, Rows streams);
void cpu_deltanet(Workspace& work, const DeltaNet& layer, const Batch& batch, Rows projected, Rows out);
void cpu_attend(Workspace& work, const Attention& layer, const Batch& batch, Rows projected, Rows out);
void cpu_accept(Workspace& work, const Batch& batch, const Drawn* drawn, const Chain& chain);
void cpu_extend(Workspace& work, const Drawn* drawn, const Chain& chain);

LayerBytes cpu_layer_bytes(const Ngram& layer);
LayerBytes cpu_layer_bytes(const DeltaNet& layer);
LayerBytes cpu_layer_bytes(const Attention& layer);

inline size_t whole_layer_bytes(size_t size_bytes) { return round_up<size_t>(size_bytes, 256); }

}  // namespace lockstep
