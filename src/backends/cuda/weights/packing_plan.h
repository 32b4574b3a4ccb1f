// Chooses how stored parts are packed: the format, the shape and the slices.
#pragma once

#include <span>

#include "backends/cuda/weights/packed.h"
#include "checkpoint/source.h"

namespace lockstep::cuda {

// Whether two parts of a stacked matrix go into one band.
bool alike(const MatrixSource& a, const MatrixSource& b);

int total_rows(std::span<const MatrixSource> parts);

// All but its memory and its rows' scales.
Packed plan_packing(std::span<const MatrixSource> parts, MatrixLayout layout);

}  // namespace lockstep::cuda
