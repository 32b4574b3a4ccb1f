// How a narrow product is cut into blocks, and a block's shared memory into parts. No choice here changes a sum.
#pragma once

#include "backends/cuda/matmul/product.h"

namespace lockstep::cuda {

inline constexpr int kNarrowTokens = 8;
inline constexpr int kNarrowWarps = 16;
inline constexpr int kScaledWarps = 14;
inline constexpr int kMostStages = 4;
inline constexpr int kShortUnits = 5;
inline constexpr int kHeldUnits = 4;
// Shared memory starts with a barrier for each warp's stages. The kernel's own bytes follow.
inline constexpr int kNarrowOwnOffset = 8 * kNarrowWarps * kMostStages;

// Of a unit, where a block holds the sums of its inputs.
LOCKSTEP_HOST_DEVICE inline int shared_sums_bytes(const ScaledLayout& layout) { return 128 * layout.biased_parts(); }

struct NarrowPlan {
  int tokens = 0;        // a block; 0 if this kernel cannot take the matrix
  int token_groups = 0;  // each reads all the weights
  int tile_blocks = 0;
  int teams = 0;  // of one warp a slice; a team takes one tile at a time
  int warps = 0;
  int team_multiplier = 0;  // a warp's team is its index times this, over 256
  int stages = 0;           // of a warp's ring of weights
  int stage_units = 0;
  int input_offset = 0;
  int input_stride = 0;
  int partial_offset = 0;
  int partial_stride = 0;  // between warps
  int ring_offset = 0;
  int shared_bytes = 0;
  bool read_once = false;
  int early_stages = 0;   // fetched before the kernel's wait
  bool is_short = false;  // each warp has at most one slice, of kShortUnits, in one stage
  bool can_hold = false;  // each has at most one slice, whose first kHeldUnits are whole stages

  [[nodiscard]] LOCKSTEP_HOST_DEVICE int blocks() const { return token_groups * tile_blocks; }
};

struct NarrowWish {
  int tokens = 0;
  int blocks = 0;  // to spread the tiles over
  int own_bytes = 0;
  int most_tokens = kNarrowTokens;  // a block
  int most_warps = kNarrowWarps;
  int block_tiles = 0;  // in place of `blocks`, for a kernel that deals its tiles out itself
  int inputs = 1;       // sets of tokens that a block holds
};

NarrowPlan plan_narrow(const Context& context, const Packed& weights, const NarrowWish& wish);
// Whether reading the weights once for each group of tokens beats the wide kernel.
bool narrow_pays(const NarrowPlan& plan, const Packed& weights);

}  // namespace lockstep::cuda
