// Packs a toy as the quantized releases are, and writes it again as the BF16 values that its codes stand for. The
// codes' values are worked out here from the formats' definitions, not by the code under test.
#pragma once

#include <set>
#include <string>

#include "models/toy_copy.h"

namespace lockstep {

enum class Packing {
  kCompressedScales,   // FP4-Local
  kPlainScales,        // NVIDIA's NVFP4 release, with block FP8 in its head and an FP8 table
  kCompressedTensors,  // NVFP4 under that library's names
  kBlockFp8,           // every matrix but the routers, and an FP8 table
  kMlx,                // affine, and norms that hold 1 + w
  kMlxPlainNorms,
  kMlxJoinable,  // as kMlx, with the same bits and group for the two matrices that mlx-lm joins
  kFp8,          // every matrix but the routers, with a scale for each row or one for all
  kMxfp4,        // the experts, and an MXFP8 table
  // INT4, for every matrix but the routers and the table
  kPackQuantized,
  kGptq,
  kGptqV2,
  kAwq,
};

struct PackedToy {
  StoredTensors packed;
  StoredTensors twin;
  size_t exceptions = 0;
  std::set<int> affine_bits;
};

PackedToy pack_toy(const std::string& toy, Packing packing);

}  // namespace lockstep
