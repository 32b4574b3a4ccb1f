// The ops of ops/ops.h, one file each. Their arguments have been checked.
#pragma once

#include "backends/cuda/context.h"

namespace lockstep::cuda {

void run(Context& context, const op::Embed& call);
void run(Context& context, const op::Gather& call);
void run(Context& context, const op::Share& call);
void run(Context& context, const op::Normalize& call);
void run(Context& context, const op::Linear& call);
void run(Context& context, const op::Adapt& call);
void run(Context& context, const op::ApplyMlp& call);
void run(Context& context, const op::MixExperts& call);
void run(Context& context, const op::HcWrite& call);
void run(Context& context, const op::HcRead& call);
void run(Context& context, const op::AddNgram& call);
void run(Context& context, const op::Recur& call);
void run(Context& context, const op::Attend& call);
void run(Context& context, const op::ScreenLogits& call);
void run(Context& context, const op::Sample& call);
void run(Context& context, const op::Accept& call);
void run(Context& context, const op::Extend& call);
void run(Context& context, const op::CutPatches& call);
void run(Context& context, const op::AddAndCentre& call);
void run(Context& context, const op::Activate& call);
void run(Context& context, const op::TurnPatches& call);
void run(Context& context, const op::AttendPatches& call);

LayerBytes layer_bytes(const Ngram& layer);
LayerBytes layer_bytes(const DeltaNet& layer);
LayerBytes layer_bytes(const Attention& layer);

}  // namespace lockstep::cuda
