#pragma once

#include <vector>

#include "checkpoint/source.h"
#include "diagnostics/contract/inputs.h"

namespace lockstep::contract {

// Gives `matrix`, which has its shape and its form, the recipes of EXL3 weights of about that deviation.
void choose_trellis_recipes(Dice& dice, MatrixSource& matrix, float deviation);

// All its weights, turned back, from bytes that are held.
std::vector<float> decode_trellis(const MatrixSource& matrix);

}  // namespace lockstep::contract
