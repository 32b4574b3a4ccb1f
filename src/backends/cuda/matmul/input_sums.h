// The sums of the inputs that biases multiply (scaled_unit.cuh), made once for all blocks of a product of many tokens.
#pragma once

#include "backends/cuda/matmul/product.h"

namespace lockstep::cuda {

// [part][row][bank][unit]: the operands of a token's four threads.
struct InputSumsView {
  uint4* data = nullptr;  // null if there are no biases
  int row_stride = 0;
  int part_stride = 0;

  [[nodiscard]] LOCKSTEP_HOST_DEVICE int place(int part, int row, int unit) const {
    return part * part_stride + row * row_stride + unit;
  }
};

// Unless the product is `grouped`, each bank has its own columns.
InputSumsView sum_inputs(Context& context, const Product& product, bool grouped);

}  // namespace lockstep::cuda
