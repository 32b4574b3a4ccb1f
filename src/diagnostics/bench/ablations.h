#pragma once

#include "engine/engine.h"

namespace lockstep {

// Each splits a kind of batching by lane, to show what it buys. Replies are equal either way.
struct Ablations {
  bool sampled_mtp = false;  // the MTP layer's draws, and its passes after the first, for sampled lanes
  bool batch_mtp = false;    // the same for all lanes
  bool deltanet_lanes = false;
};

// For EngineOptions::make_round. Empty if nothing is ablated.
RoundMaker ablated_rounds(Ablations ablate);

}  // namespace lockstep
