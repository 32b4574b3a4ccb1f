// Routes many rows in one launch, and groups their tokens by expert.
#pragma once

#include <algorithm>

#include "backends/cuda/experts/route.cuh"
#include "backends/cuda/matmul/product.h"

namespace lockstep::cuda {

struct Touched;

constexpr int kDealtTokens = 4;  // of a group, since a block holds two

// Where the experts' tokens go, in groups of up to `tokens`.
struct GroupList {
  Group* groups = nullptr;
  Touched* touched = nullptr;  // if it is not null, in place of `groups`
  int32_t* used = nullptr;     // gets the number of groups; the rest of `most` are emptied
  int most = 0;
  int tokens = 0;      // 0: there is no such list
  bool evens = false;  // an expert's groups are of one size, as far as the piped product's sizes allow
};

inline int pair_count(const Routing& routing) { return routing.row_count * routing.chosen; }
inline double mean_tokens(const Routing& routing) { return static_cast<double>(pair_count(routing)) / routing.count; }

inline int most_groups(const Routing& routing, int tokens) {
  return std::min(pair_count(routing), (pair_count(routing) + routing.count * (tokens - 1)) / tokens);
}

// Cuts groups into one or two lists, and returns the experts' lists of pairs. If `experts` is not null it gets each
// pair's, or kNone, which the next kernel may read before its wait.
const int32_t* route_and_group(Context& context, const Routing& routing, const GroupList& first,
                               const GroupList& second = {}, int32_t* experts = nullptr);

}  // namespace lockstep::cuda
