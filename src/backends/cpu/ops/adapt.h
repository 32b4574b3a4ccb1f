#pragma once

#include "backends/cpu/ops/linear.h"
#include "backends/cpu/ops/share.h"

namespace lockstep {

// An MLP, with the changes of the batch's adapters. Making it takes its scratch.
class MlpRun {
 public:
  MlpRun(Context& work, const Mlp& mlp, const Batch& batch, int rows);

  // `room` is for inputs as wide as those of either product.
  void run(InputChunk* room, RowsView in, RowsView out) const;

 private:
  Context& work_;
  const Mlp& mlp_;
  const Batch& batch_;
  SharedRows hidden_;
  Grid<float> sums_;
  Grid<float> scratch_;
};

}  // namespace lockstep
