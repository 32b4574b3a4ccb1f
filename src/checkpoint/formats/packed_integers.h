// Integer weights with zero points, as compressed-tensors, GPTQ, AWQ and auto-round pack them. All are affine.
#pragma once

#include "checkpoint/tensors.h"

namespace lockstep {

// Each takes the tensors of a matrix whose name and shape are set: from `weight_packed`, or from `qweight`.
void take_pack_quantized(TensorStore& tensors, MatrixSource& matrix);
void take_qweight(TensorStore& tensors, MatrixSource& matrix);

}  // namespace lockstep
