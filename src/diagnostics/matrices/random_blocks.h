#pragma once

#include <vector>

#include "checkpoint/source.h"
#include "diagnostics/contract/inputs.h"

namespace lockstep::contract {

// The bytes of a matrix whose shape and block type `matrix` has. Sets its format, and the global scale that gives its
// weights that deviation.
std::vector<uint8_t> random_blocks(Dice& dice, MatrixSource& matrix, float deviation);

// For each column of a row: the size of what a backend may sum apart from the codes, and take away again.
std::vector<float> block_offsets(const MatrixSource& matrix, int row);

}  // namespace lockstep::contract
