// Where a weight's stored bytes come from, and what they mean.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "checkpoint/blocks/block_form.h"
#include "checkpoint/formats/trellis.h"
#include "checkpoint/synthetic/recipe.h"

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
  // E4M3 codes [rows, columns]; scales [rows / 128, columns / 128], both rounded up: w = scale * code
  kBlockFp8,
  // Unsigned `bits`-bit codes, with a scale and a bias for each `group` columns of a row: w = scale * code + bias
  kAffine,
  kFp8,     // E4M3 codes [rows, columns]; scales [rows], or none but the global scale: w = scale * code
  kMxfp4,   // codes as NVFP4's; E8M0 scales [rows, columns / 32]
  kBlocks,  // GGUF's, in `codes`
  // EXL3's tiles, [tile of columns][tile of rows]; F16 `scales` for the columns, and F16 `biases` that scale the rows
  kTrellis,
};

// From row `first` on, a matrix is made of tables [outer][inner] of runs of `width` rows, each stored as
// [inner][outer].
struct RowOrder {
  int first = 0;
  int outer = 1;
  int inner = 1;
  int width = 1;

  [[nodiscard]] bool suits(int64_t rows) const {
    return inner > 0 && rows >= first && rows <= INT32_MAX && (rows - first) % (int64_t{outer} * inner * width) == 0;
  }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE int stored(int row) const {
    if (row < first || outer == 1) return row;
    const int place = (row - first) / width % (outer * inner);
    return row + (place % inner * outer + place / inner - place) * width;
  }
};

// How affine weights lie in their tensors. A stream is a run of `bits`-bit numbers in little-endian 32-bit words. In
// all but kMlx, `biases` holds zero points, and a bias is -scale * zero point.
enum class AffinePacking : int32_t {
  // A stream of codes for each row; scales and biases [rows, groups]
  kMlx,
  // The same codes and scales. Zero points [words, groups], a stream down each column; if none, each is the middle code
  kCompressedTensors,
  // Codes [words, rows], a stream down each column; scales [groups, rows]; a stream of zero points for each group
  kGptqV2,
  // The same, but a zero point is stored less one
  kGptq,
  // As kGptqV2, but with a stream of codes for each column. Every word holds its eight numbers as 0 2 4 6 1 3 5 7
  kAwq,
};

// What the scales and biases of FP8, block FP8 and affine weights are stored as.
enum class ScaleType : int32_t { kBf16, kF16, kF32 };

inline constexpr int kFp8Block = 128;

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

  ScaleType scale_type = ScaleType::kBf16;  // FP8, block FP8 and affine. With scales, the global scale is 1
  ByteSource biases;                        // affine
  int bits = 0;                             // affine: 2, 3, 4, 5, 6 or 8
  int group = 0;                            // affine: a multiple of 32 that divides `columns`
  AffinePacking packing = AffinePacking::kMlx;

  BlockType block = BlockType::kPlain;  // NVFP4 and MXFP4 may come in blocks too, and then have no `scales`
  RowOrder row_order;                   // of blocks, and of weights that have no `scales` for their rows
  TrellisForm trellis;

  // A rank may take only some of the stored rows. The bytes above are still those of all.
  int rows_before = 0;
  int rows_after = 0;
  bool continues = false;  // the part before it has other rows of the same stored matrix

  [[nodiscard]] int stored_rows() const { return rows_before + rows + rows_after; }
};

LOCKSTEP_HOST_DEVICE constexpr int scale_type_bytes(ScaleType type) { return type == ScaleType::kF32 ? 4 : 2; }

// Element `index` of stored scales or biases.
LOCKSTEP_HOST_DEVICE inline float scale_at(const void* scales, ScaleType type, size_t index) {
  const uint8_t* bytes = static_cast<const uint8_t*>(scales) + index * scale_type_bytes(type);
  const auto low = static_cast<uint16_t>(bytes[0] | (bytes[1] << 8));
  if (type == ScaleType::kF32) return float_from_bits(low | (uint32_t{bytes[2]} << 16) | (uint32_t{bytes[3]} << 24));
  return type == ScaleType::kBf16 ? to_float(Bf16{low}) : f16_to_float(low);
}

// Code `index` of an affine row. Rows end on a word, so an index may also run on through the whole matrix.
LOCKSTEP_HOST_DEVICE inline uint32_t affine_code(const void* codes, int bits, size_t index) {
  const uint8_t* bytes = static_cast<const uint8_t*>(codes) + index * bits / 8;
  const auto shift = static_cast<int>(index * bits % 8);
  const uint32_t window = bytes[0] | (shift + bits > 8 ? uint32_t{bytes[1]} << 8 : 0);
  return (window >> shift) & ((1U << bits) - 1);
}

}  // namespace lockstep
