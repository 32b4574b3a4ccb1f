// How a narrow product is cut into blocks, and a block's shared memory into parts. No choice here changes a sum.
#pragma once

#include "backends/cuda/product.h"

namespace lockstep::cuda {

inline constexpr int kNarrowTokens = 8;
inline constexpr int kNarrowWarps = 16;
inline constexpr int kMostStages = 8;
// Half a multiprocessor's, so that the next kernel can start beside this one and fetch its weights.
inline constexpr int kHopperNarrowBytes = 113 * 1024;

LOCKSTEP_HOST_DEVICE constexpr int stage_units(Format format) { return 8 / row_words(format); }
LOCKSTEP_HOST_DEVICE constexpr int stage_bytes(Format format) { return stage_units(format) * unit_bytes(format); }

struct NarrowPlan {
  int tokens = 0;        // a block; 0 if the matrix is too wide for this kernel
  int token_groups = 0;  // each reads all the weights
  int tile_blocks = 0;
  int teams = 0;   // of one warp a slice; a team takes one tile at a time
  int stages = 0;  // of a warp's ring of weights
  // Shared memory: the kernel's own bytes, then these.
  int input_offset = 0;
  int input_stride = 0;
  int partial_offset = 0;
  int ring_offset = 0;
  int shared_bytes = 0;
  int prefetch_bytes = 0;  // a warp, past its ring

  [[nodiscard]] LOCKSTEP_HOST_DEVICE int blocks() const { return token_groups * tile_blocks; }
};

struct NarrowWish {
  int tokens = 0;
  int blocks = 0;  // to spread the tiles over
  int own_bytes = 0;
  int warps = kNarrowWarps;
};

NarrowPlan plan_narrow(const Context& context, const Packed& weights, const NarrowWish& wish);
// Whether reading the weights once for each group of tokens beats the wide kernel.
bool narrow_pays(const NarrowPlan& plan, const Packed& weights);

}  // namespace lockstep::cuda
