// The device's side of the expert cache. Its tables are device data, so a recorded pass serves whatever is cached.
#pragma once

#include "backends/cuda/context.h"

namespace lockstep::cuda {

struct Routing;

// An expert is in one place only. The first `kept` places are slots on the device, and the others homes on the host.
struct ExpertState {
  float heat;  // the passes that chose it, of which the older count less
  int32_t place;
};

// One of a layer's two matrices.
struct CachedBank {
  std::byte* slots = nullptr;
  std::byte* homes = nullptr;
  std::byte* transit = nullptr;  // on the device, for experts that only pass through. All layers share it
  std::byte* guessed = nullptr;  // room for one expert. Layers take turns with two of these
  int64_t* offsets = nullptr;    // Packed::bank_offsets, from `slots`
  int64_t expert_bytes = 0;
};

// The expert that a layer is expected to miss. It is fetched while the layers before run, when the link would be idle.
struct ExpertGuess {
  int32_t home;  // kNone: there is no guess
  bool is_fetched;
  float right;  // the share of recent guesses that were
};

struct CachedLayer {
  CachedBank banks[2];
  ExpertState* states = nullptr;
  ExpertGuess* guess = nullptr;
  int kept = 0;
  int transit_experts = 0;  // those past so many are read where they are, over the link
};

// Brings in the chosen experts that are missing. Each trades places with a much colder one if there is any that the
// pass does not need, and else goes to the transit. With `next`, it then starts on a guess for that layer, by
// `next_logits`.
void fetch_chosen(Context& context, const CachedLayer& layer, const Routing& routing, ExpertTraffic* traffic,
                  const CachedLayer* next, const float* next_logits);
// Sets the offsets for a transit that holds a copy of the homes.
void point_at_transit(Context& context, const CachedLayer& layer, int experts);

}  // namespace lockstep::cuda
