// The scales that multiply a row's finished sum. With them FP8 is packed as MXFP8 whose own scales are all 1, and needs
// no product of its own.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "backends/cuda/weights/repack.h"

namespace lockstep::cuda {

inline bool has_row_scales(const MatrixSource& part) {
  return part.format == WeightFormat::kFp8 && part.scales.size_bytes > 0;
}

// Decides, with no byte read, whether the band has one scale or a list of them. A list is only outlined.
void plan_row_scales(Band& band, std::span<const MatrixSource> parts, MatrixLayout layout);
// Gives the band's list its size, and a place that is not null, since products choose their kernels by that.
void outline_row_scales(Band& band);

// These two are for a band that has a list.
size_t row_scale_count(const Packed& packed);
std::vector<float> gather_row_scales(const Packed& packed, std::span<const MatrixSource> parts,
                                     std::span<const Placement> placements);

}  // namespace lockstep::cuda
