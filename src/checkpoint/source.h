// Where a weight's stored bytes come from, and what they mean.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "checkpoint/recipe.h"

namespace lockstep {

// A range of mapped memory, aligned to nothing and valid until Backend::load returns; or a recipe.
struct ByteSource {
  const std::byte* mapped = nullptr;
  std::optional<Recipe> recipe;
  size_t size_bytes = 0;
};

enum class WeightFormat : int32_t {
  kBf16,   // codes [rows, columns]
  kF16,    // the same; rounded to bf16 at load
  kF32,    // the same; rounded to bf16 at load
  kNvfp4,  // codes [rows, columns / 2], the even column in the low nibble; E4M3 scales [rows, columns / 16]
  kMxfp8,  // E4M3 codes [rows, columns]; E8M0 scales [rows, columns / 32]
};

// One matrix [out, in]. The checkpoint has checked every size, and every exception's index, against the shape.
struct MatrixSource {
  std::string name;
  WeightFormat format = WeightFormat::kBf16;
  int rows = 0;
  int columns = 0;
  ByteSource codes;
  ByteSource scales;
  bool compressed_scales = false;  // NVFP4: `scales` holds nvfp4_csf_fixed, and `scale_exceptions` its patches
  ByteSource scale_exceptions;
  float global_scale = 1;  // multiplies the fp32 sum
};

}  // namespace lockstep
