// The ops of ops/ops.h, whose arguments are already checked.
#pragma once

#include <span>

#include "backends/cpu/context.h"
#include "ops/ops.h"

namespace lockstep {

void cpu_run(Context& work, const op::Embed& call);
void cpu_run(Context& work, const op::Gather& call);
void cpu_run(Context& work, const op::Share& call);
void cpu_run(Context& work, const op::Normalize& call);
void cpu_run(Context& work, const op::Linear& call);
void cpu_run(Context& work, const op::Adapt& call);
void cpu_run(Context& work, const op::ApplyMlp& call);
void cpu_run(Context& work, const op::MixExperts& call);
void cpu_run(Context& work, const op::HcWrite& call);
void cpu_run(Context& work, const op::HcRead& call);
void cpu_run(Context& work, const op::AddNgram& call);
void cpu_run(Context& work, const op::Recur& call);
void cpu_run(Context& work, const op::Attend& call);
inline void cpu_run(Context& work, const op::ScreenLogits& call) {
  cpu_run(work, op::Linear{call.matrix, call.in, call.out});
}
void cpu_run(Context& work, const op::Sample& call);
void cpu_run(Context& work, const op::Accept& call);
void cpu_run(Context& work, const op::Extend& call);
void cpu_run(Context& work, const op::CutPatches& call);
void cpu_run(Context& work, const op::AddAndCentre& call);
void cpu_run(Context& work, const op::Activate& call);
void cpu_run(Context& work, const op::TurnPatches& call);
void cpu_run(Context& work, const op::AttendPatches& call);

LayerBytes cpu_layer_bytes(const Ngram& layer);
LayerBytes cpu_layer_bytes(const DeltaNet& layer);
LayerBytes cpu_layer_bytes(const Attention& layer);

inline size_t whole_layer_bytes(size_t size_bytes) { return round_up<size_t>(size_bytes, 256); }

}  // namespace lockstep
