#pragma once

#include <string>

#include "checkpoint/tensors.h"

namespace lockstep {

// Gives the hash constants their usual names, and turns the packed signs of old packs into scales.
void undo_exl3_layout(TensorStore& tensors);

// `matrix` has its name and shape.
void take_trellis(TensorStore& tensors, MatrixSource& matrix);

}  // namespace lockstep
