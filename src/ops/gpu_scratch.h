// Bounds on a GPU's scratch memory. The backend keeps to them, and the memory plan counts on them without a GPU.
#pragma once

#include <cstddef>

namespace lockstep {

// Passes of few rows split their sums over more blocks, and so can need more scratch than the largest pass does.
inline constexpr size_t kGpuLeastScratchBytes = size_t{192} << 20;
inline constexpr size_t kGpuScoreBytes = size_t{512} << 20;    // the indexer's scores
inline constexpr size_t kGpuPartialBytes = size_t{128} << 20;  // attention's partial sums

}  // namespace lockstep
