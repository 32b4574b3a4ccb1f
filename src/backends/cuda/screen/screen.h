// An 8-bit copy of lm_head that rules out nearly every token, so that only the others' stored weights are read.
//
// A row w is step * codes + rest, and an input x is its own step * 16-bit codes + rest. The codes' product is an exact
// integer. By the Cauchy-Schwarz inequality, the logit that the full product gives is within reach * |x| of it, where
// a row's reach covers both rests and the rounding of the full product's sums.
#pragma once

#include "backends/cuda/context.h"
#include "backends/cuda/weights/packed.h"

namespace lockstep::cuda {

struct alignas(8) ScreenRow {
  float step;
  float reach;  // infinite if nothing can be said
};

// It has the tiles and units of the full matrix. A unit is two A operands of `multiply_add_bytes`.
struct PackedScreen {
  static constexpr int kUnitBytes = kTileRows * kUnitColumns;
  std::byte* codes = nullptr;
  ScreenRow* rows = nullptr;
  int tiles = 0;
  int units = 0;
};

// Null unless the matrix is bf16.
MatrixPtr make_screen(Context& context, const Matrix& full, RunKind kind);

}  // namespace lockstep::cuda
