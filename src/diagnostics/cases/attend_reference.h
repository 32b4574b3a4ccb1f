#pragma once

#include <vector>

#include "diagnostics/contract/lane_op.h"

namespace lockstep::contract {

// The vectors of an Attention layer, on the host. A norm that the layer lacks is empty.
struct AttentionWeights {
  std::vector<float> query_norm;
  std::vector<float> key_norm;
  std::vector<float> index_query_norm;
  std::vector<float> index_key_norm;
  std::vector<float> frequencies;
};

// Rounding leaves it open which of two blocks with nearly equal scores the indexer takes. The reference starts from its
// own choice, and accepts another only if the scores' bounds allow it. Equal scores allow none: the lower block wins.
std::vector<Approxes> attention_reference(ThreadPool& pool, const Attention& layer, const AttentionWeights& weights,
                                          const Reading& reading);

}  // namespace lockstep::contract
