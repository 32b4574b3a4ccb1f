// Low-rank changes to dense matrices. Each row names its own adapter, and a row that names none keeps its bits.
#pragma once

#include "ops/batch.h"
#include "ops/tensor.h"

namespace lockstep {

inline constexpr int kRankStep = 16;
inline constexpr int kMostRank = 256;
inline constexpr int kMostAdaptedParts = 4;

// Adds scale * up * bf16(down * x). A smaller rank is padded with zeros.
struct LowRank {
  const Bf16* down = nullptr;  // [rank][inputs]
  const Bf16* up = nullptr;    // [outputs][rank]
  int32_t rank = 0;            // a multiple of kRankStep; 0 leaves the part as it is
  float scale = 0;
};

// What adapters do to the parts of one matrix.
struct Adaptation {
  const LowRank* changes = nullptr;  // in the backend's memory; null while no adapter changes this matrix
  int stride = 0;                    // from one adapter's to the next one's
  int parts = 0;
  int starts[kMostAdaptedParts + 1] = {};  // each part's first output, and then the end

  [[nodiscard]] bool applies(const Batch& batch) const { return batch.adapts && changes != nullptr; }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE LowRank change(int adapter, int part) const {
    return adapter == kNone ? LowRank{} : changes[adapter * stride + part];
  }
};

}  // namespace lockstep
