#pragma once

#include <span>
#include <string>

#include "models/packer.h"

namespace lockstep {

// Adds a matrix as 4-bit integers in one of the four packings that have zero points, and rounds `values` to them.
void add_int4(StoredTensors& tensors, Packing packing, const std::string& module, int64_t rows,
              std::span<float> values);

}  // namespace lockstep
