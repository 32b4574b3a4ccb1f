// Brings stored matrices to the GPU and packs them there.
#pragma once

#include <span>

#include "backends/cuda/context.h"
#include "backends/cuda/repack.h"

namespace lockstep::cuda {

class Loader {
 public:
  explicit Loader(Context& context);

  MatrixPtr load(std::span<const MatrixSource> parts, MatrixLayout layout);

 private:
  Band load_band(std::span<const MatrixSource> parts, MatrixLayout layout);
  StoredPart stage(const MatrixSource& part);

  Context& context_;
  Buffer staging_;  // one part at a time, as it is stored
  Buffer unfit_;
};

MatrixPtr make_subset(Context& context, const Matrix& full, int rows, Fidelity fidelity);
void fill_subset(Context& context, Matrix& subset, const Matrix& full, int first, const int32_t* rows, int count);

}  // namespace lockstep::cuda
