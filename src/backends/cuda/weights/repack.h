// The kernels that turn stored tensors into packed matrices.
#pragma once

#include <span>

#include "backends/cuda/context.h"
#include "backends/cuda/weights/packed.h"

namespace lockstep::cuda {

// Where a part's rows go.
struct Placement {
  MatrixLayout layout;
  int bank = 0;
  int first_row = 0;  // in a gated matrix, 0 for the gate and 8 for the up projection
  int part = 0;       // in its bank
  TrellisSlot slot;

  [[nodiscard]] LOCKSTEP_HOST_DEVICE int packed_row(int row, int part_rows) const {
    if (layout.kind == MatrixLayout::Kind::kGated) return row / 8 * kTileRows + first_row + row % 8;
    if (layout.kind != MatrixLayout::Kind::kHcUp) return first_row + row;
    const int width = part_rows / layout.streams;
    return row % width * padded_streams(layout.streams) + row / width;
  }
};

// One part of a matrix in GPU memory as it is stored. See MatrixSource.
struct StoredPart {
  const uint8_t* codes = nullptr;  // of the first stored row, though only those of `rows` need be there
  uint8_t* scales = nullptr;
  const uint8_t* biases = nullptr;             // null if there are none
  const uint8_t* compressed_scales = nullptr;  // if set, `scales` is the room for their plain form
  const uint32_t* exceptions = nullptr;
  int exception_count = 0;
  WeightFormat format = WeightFormat::kBf16;
  ScaleType scale_type = ScaleType::kBf16;
  AffinePacking packing = AffinePacking::kMlx;
  int bits = 0;
  int group = 0;
  int rows = 0;
  int rows_before = 0;
  int stored_rows = 0;
  int columns = 0;
  BlockType block = BlockType::kPlain;
  BlockForm form;
  RowOrder row_order;
  Placement placement;
};

struct RecipeFill {
  Recipe recipe;
  uint64_t* words = nullptr;
  int64_t count = 0;
  uint64_t first = 0;
};

// A list that one launch works through, with the host's copy of it.
template <typename T>
struct StagedList {
  std::span<const T> on_host;
  const T* on_device = nullptr;
};
using StagedParts = StagedList<StoredPart>;

void fill_from_recipes(Context& context, const StagedList<RecipeFill>& fills);
// Sets `*unfit` for an E4M3 code that is NaN, an MXFP8 scale over 2^7, or an MXFP4 scale over 2^9.
void repack(Context& context, const StagedParts& parts, const Packed& packed, int32_t* unfit);
// The formats are equal, or `from` is bf16 and `to` MXFP8, which takes values up to 2^14. Both have a scale for each
// row, or neither.
void copy_packed_rows(Context& context, const Packed& to, const Packed& from, int first, const int32_t* rows,
                      int count);

// What those two call for a matrix with group scales.
void repack_scaled(Context& context, const StagedParts& parts, const Packed& packed, int32_t* unfit);
void copy_scaled_rows(Context& context, const Packed& to, const Packed& from, int first, const int32_t* rows,
                      int count);

}  // namespace lockstep::cuda
