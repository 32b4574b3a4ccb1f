#pragma once

#include "engine/round/round.h"

namespace lockstep {

// What a Round and its draft vocabulary would take on `device`. Nothing is allocated there and no weight is read, so
// `model` may be an outline. Activations, tables and logits are exact; the ops' scratch is an estimate.
// It takes the model's activations, as a Round does.
size_t estimate_round_bytes(Model& model, const EngineOptions& options, const DeviceInfo& device,
                            const RoundLimits& limits);

}  // namespace lockstep
