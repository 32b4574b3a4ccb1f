// Hands the rows of a batch's segments out to blocks.
#pragma once

#include "backends/cuda/primitives/arithmetic.cuh"
#include "ops/batch.h"

namespace lockstep::cuda {

// Up to a fixed count of consecutive rows of one segment.
struct RowTile {
  int first_row = 0;
  int rows = 0;  // 0: there is no such tile
  int position = 0;
  int lane = 0;
  int segment = 0;
};

// A range of the batch's rows, cut into tiles. Segment s starts at tile (its first row in the range) / tile_rows + s,
// so no two overlap, and a block can find its tile with no table but the segments.
struct Tiling {
  int first_row;
  int end_row;
  int tile_rows;

  [[nodiscard]] int tiles(const Batch& batch) const {
    return (end_row - first_row - 1) / tile_rows + batch.segment_count;
  }
};

// All threads of a warp call this together.
__device__ inline RowTile find_tile(const Batch& batch, const Tiling& tiling, int tile) {
  for (int base = 0; base < batch.segment_count; base += 32) {
    const int index = base + thread_in_warp();
    RowTile own;
    if (index < batch.segment_count) {
      const Segment& segment = batch.segments[index];
      const int start = max(segment.first_row, tiling.first_row);
      const int first = start + (tile - index - (start - tiling.first_row) / tiling.tile_rows) * tiling.tile_rows;
      const int end = min(segment.first_row + segment.rows, tiling.end_row);
      own = {first, first < start ? 0 : min(tiling.tile_rows, end - first),
             segment.position + first - segment.first_row, segment.lane, index};
    }
    if (!__any_sync(kWholeWarp, own.rows > 0)) continue;
    // A sum, unlike a shuffle, lands in the warp's uniform registers.
    const auto found = [&](int value) { return __reduce_add_sync(kWholeWarp, own.rows > 0 ? value : 0); };
    return {found(own.first_row), found(own.rows), found(own.position), found(own.lane), found(own.segment)};
  }
  return {};
}

}  // namespace lockstep::cuda
