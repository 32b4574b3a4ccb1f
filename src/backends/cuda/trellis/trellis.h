#pragma once

#include "backends/cuda/matmul/product.h"
#include "backends/cuda/weights/repack.h"

namespace lockstep::cuda {

inline constexpr int kFewTrellisTokens = 8;
inline constexpr int kManyTrellisTokens = 64;

void repack_trellis(Context& context, const StagedParts& parts, const Packed& packed);

struct TrellisGroups : Groups {
  const int32_t* used = nullptr;
  const int32_t* experts = nullptr;  // of each pair, or kNone
};

// The tokens that a group should hold when experts have `mean_tokens` each.
inline int trellis_group_tokens(double mean_tokens) {
  return mean_tokens <= 6 ? kFewTrellisTokens : kManyTrellisTokens;
}
// With `is_ready`, the last launch has already waited for the input.
void multiply_trellis(Context& context, const Product& product, bool is_ready);

}  // namespace lockstep::cuda
