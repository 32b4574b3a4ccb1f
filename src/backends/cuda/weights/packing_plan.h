// Chooses how stored parts are packed: the format, the shape and the slices.
#pragma once

#include <span>

#include "backends/cuda/weights/packed.h"
#include "checkpoint/source.h"

namespace lockstep::cuda {

// For the parts of one bank.
std::vector<TrellisSlot> trellis_slots(std::span<const MatrixSource> parts, MatrixLayout layout);
int total_rows(std::span<const MatrixSource> parts);

// All but its memory.
std::unique_ptr<PackedMatrix> plan_matrix(std::span<const MatrixSource> parts, MatrixLayout layout);

}  // namespace lockstep::cuda
