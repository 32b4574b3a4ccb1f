// The kernels that turn stored tensors into packed matrices.
#pragma once

#include "backends/cuda/context.h"
#include "backends/cuda/packed.h"

namespace lockstep::cuda {

// One part of a matrix in GPU memory as it is stored, with plain scales.
struct StoredPart {
  const uint8_t* codes = nullptr;
  const uint8_t* scales = nullptr;
  WeightFormat format = WeightFormat::kBf16;
  int rows = 0;
  int columns = 0;
};

// Where a part's rows go.
struct Placement {
  MatrixLayout layout;
  int bank = 0;
  int first_row = 0;  // in a gated matrix, 0 for the gate and 8 for the up projection

  [[nodiscard]] LOCKSTEP_HOST_DEVICE int packed_row(int row, int part_rows) const {
    if (layout.kind == MatrixLayout::Kind::kGated) return row / 8 * kTileRows + first_row + row % 8;
    if (layout.kind != MatrixLayout::Kind::kHcUp) return first_row + row;
    const int width = part_rows / layout.streams;
    return row % width * padded_streams(layout.streams) + row / width;
  }
};

// `to` has room for whole words of eight bytes.
void fill_from_recipe(Context& context, const Recipe& recipe, std::byte* to, size_t size_bytes);
void expand_scales(Context& context, const uint8_t* fixed, const uint32_t* exceptions, int exception_count,
                   uint8_t* scales, int rows, int columns);
// Sets `*unfit` for an MXFP8 value that is NaN or whose scale is over 2^7. A packed bf16 takes any stored format.
void repack(Context& context, const StoredPart& part, const Packed& packed, const Placement& placement, int32_t* unfit);
// The formats are equal, or `from` is bf16 and `to` MXFP8, which takes values up to 2^14.
void copy_packed_rows(Context& context, const Packed& to, const Packed& from, int first, const int32_t* rows,
                      int count);

}  // namespace lockstep::cuda
