// How matrices lie in GPU memory: as the tensor cores' A operand wants them, still in their stored width.
//
// A tile is 16 rows, and a unit is 64 columns of a tile; both are padded with zeros. A tile's units follow each other.
// In a unit, thread 4 g + c of a warp owns rows g and g + 8, and of each the eight pairs of columns 8 p + 2 c and
// 8 p + 2 c + 1. The unit's scales follow its codes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "backends/cuda/trellis/layout.h"
#include "backends/cuda/weights/scaled.h"
#include "ops/weights.h"

namespace lockstep::cuda {

// The last two are laid out as scaled.h and trellis/layout.h say, and the functions of a format below are not for them.
enum class Format : int32_t { kBf16, kMxfp8, kNvfp4, kScaled, kTrellis };

inline constexpr int kTileRows = 16;
inline constexpr int kUnitColumns = 64;
inline constexpr int kMostSlices = 8;

// The 32-bit words that hold one thread's eight pairs of one row.
LOCKSTEP_HOST_DEVICE constexpr int row_words(Format format) {
  return format == Format::kBf16 ? 8 : format == Format::kMxfp8 ? 4 : 2;
}
LOCKSTEP_HOST_DEVICE constexpr int row_scale_bytes(Format format) {
  return format == Format::kBf16 ? 0 : format == Format::kMxfp8 ? 2 : 4;
}
LOCKSTEP_HOST_DEVICE constexpr int code_bytes(Format format) { return row_words(format) * 256; }
LOCKSTEP_HOST_DEVICE constexpr int unit_bytes(Format format) {
  return code_bytes(format) + kTileRows * row_scale_bytes(format);
}
// Offsets in a unit, for a row of the tile.
LOCKSTEP_HOST_DEVICE constexpr int word_offset(int row, int c, int word) {
  return word / 2 * 512 + (row % 8 * 4 + c) * 16 + word % 2 * 8 + row / 8 * 4;
}
LOCKSTEP_HOST_DEVICE constexpr int scale_offset(Format format, int row) {
  return code_bytes(format) + (row % 8 * 2 + row / 8) * row_scale_bytes(format);
}

// NVFP4 unpacks to 2^-8 of its value, so that its largest scale still fits bf16; the row's scale makes up for it.
inline constexpr float kNvfp4Makeup = 256;
// MXFP4 is packed as NVFP4, whose scales have five bits of exponent: 2^-21 to 2^9. A larger scale is refused. A group
// with a smaller one, whose weights are all under 1.5e-6, becomes zeros. A wider form for such matrices would make
// their size depend on their bytes, which a plan does not read.
inline constexpr int kLeastMxfp4Scale = 106;
inline constexpr int kLargestMxfp4Scale = 136;

// A matrix, or a bank of equal ones: experts, or the streams' shares of a hyper-connection's down projection.
//
// The order of its sums: each slice of `slice_units` units rises through k in groups of 16 from zero, the slices are
// added in order, and the total is multiplied by the row's scale. Slices follow from the shape alone.
struct Packed {
  std::byte* data = nullptr;
  const int64_t* bank_offsets = nullptr;  // of cached experts: where each lies now. Null: one after the other
  const float* scales = nullptr;          // null: every row has `scale`
  float scale = 1;
  bool tiles_share_scales = false;  // kTileRows scales a bank; else one a packed row of each
  Format format = Format::kBf16;
  int unit_stride = 0;  // bytes
  int tiles = 0;
  int columns = 0;
  int units = 0;  // of a tile
  int slice_units = 0;
  int slices = 0;
  int banks = 1;
  TrellisShape trellis;
  ScaledLayout layout;

  // Whether scales apply to each group's sum. Such a matrix has kernels of its own.
  [[nodiscard]] LOCKSTEP_HOST_DEVICE bool has_group_scales() const { return format == Format::kScaled; }
  [[nodiscard]] bool is_trellis() const { return format == Format::kTrellis; }
  [[nodiscard]] bool is_unscaled_bf16() const { return format == Format::kBf16 && scales == nullptr && scale == 1; }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE int unit_columns() const {
    return has_group_scales() ? kScaledUnitColumns : kUnitColumns;
  }
  void set_format(Format chosen, ScaledLayout chosen_layout = {}) {
    format = chosen;
    layout = chosen_layout;
    unit_stride = has_group_scales() ? layout.unit_bytes() : unit_bytes(format);
  }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE size_t bank_bytes() const {
    return static_cast<size_t>(tiles) * units * unit_stride;
  }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE std::byte* unit_at(int bank, int tile, int unit) const {
    if (bank_offsets != nullptr)
      return data + (bank_offsets[bank] + static_cast<int64_t>(tile * units + unit) * unit_stride);
    return data + static_cast<size_t>((bank * tiles + tile) * units + unit) * unit_stride;
  }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE float row_scale(int bank, int row) const {
    if (scales == nullptr) return scale;
    return scales[tiles_share_scales ? bank * kTileRows + row % kTileRows : bank * tiles * kTileRows + row];
  }
};

// The up projection of a hyper-connection keeps all streams of a column together, this many packed rows apart.
LOCKSTEP_HOST_DEVICE constexpr int padded_streams(int streams) { return streams <= 2 ? streams : streams <= 4 ? 4 : 8; }

// Consecutive rows that share a format and a scale. Only a stacked matrix can have more than one.
struct Band {
  Packed packed;
  int first_row = 0;
  int rows = 0;
  size_t parts = 0;  // stored ones, of all banks
  Buffer data;
  Buffer scales;
};

class GpuExpertCache;

class PackedMatrix final : public Matrix {
 public:
  using Matrix::Matrix;

  [[nodiscard]] size_t size_bytes() const override {
    size_t total = 0;
    for (const Band& band : bands) total += band.packed.bank_bytes() * band.packed.banks + band.scales.size_bytes();
    return total;
  }

  std::vector<Band> bands;
  std::shared_ptr<GpuExpertCache> cache;  // owns the memory of a bank of cached experts
  int cached_layer = 0;
};

inline const std::vector<Band>& bands_of(const Matrix& matrix) {
  return static_cast<const PackedMatrix&>(matrix).bands;
}
inline const Packed& packed_of(const Matrix& matrix) { return bands_of(matrix).front().packed; }

}  // namespace lockstep::cuda
