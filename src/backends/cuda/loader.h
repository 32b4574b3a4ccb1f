// Brings stored matrices to the GPU and packs them there, as many parts at a time as fill a window of the upload.
#pragma once

#include <array>
#include <span>
#include <utility>

#include "backends/cuda/context.h"
#include "backends/cuda/repack.h"
#include "backends/cuda/upload.h"

namespace lockstep::cuda {

class Loader {
 public:
  explicit Loader(Context& context);

  MatrixPtr load(std::span<const MatrixSource> parts, MatrixLayout layout);
  LoadTimes take_times() { return std::exchange(times_, {}); }

 private:
  // Parts as they are stored.
  struct Staging {
    Buffer memory;
    Event packed = create_event();
  };

  Band load_band(std::span<const MatrixSource> parts, MatrixLayout layout);
  void pack(std::span<const MatrixSource> parts, std::span<const Placement> placements, const Packed& packed);
  void wait();
  void expect_fit(std::span<const MatrixSource> parts);

  Context& context_;
  LoadTimes times_;
  Uploader uploader_;
  std::array<Staging, 2> staging_;  // one fills while the other is packed
  size_t batches_ = 0;
  Buffer unfit_;
};

MatrixPtr make_subset(Context& context, const Matrix& full, int rows, Fidelity fidelity);
void fill_subset(Context& context, Matrix& subset, const Matrix& full, int first, const int32_t* rows, int count);

}  // namespace lockstep::cuda
