// The ways to run the routed experts' products. All leave each pair's output and softmax weight for `experts`.
#pragma once

#include "backends/cuda/matmul/product.h"

namespace lockstep::cuda {

struct ExpertOutputs;
struct Routing;

// The routed experts' two products, and those of the shared expert that are yet to be launched. Others have no input.
struct ExpertProducts {
  Product up;
  Product down;
  Product shared_up;
  Product shared_down;
  std::function<void()> between = [] {};       // called once `up` is launched, and before `down` is
  std::function<void(bool)> gate_shared = {};  // if not empty, it makes the input of `shared_down` (adapt_and_gate)
  bool needs_between = false;
};

inline void multiply_if_left(Context& context, Product& shared) {
  if (!shared.in.empty()) multiply(context, {&shared, 1});
  shared = {};
}

// False, with nothing launched, if the rows are too many or too wide.
bool run_few_experts(Context& context, const Routing& routing, const ExpertProducts& products);
void run_grouped_experts(Context& context, const Routing& routing, ExpertProducts products);
// For EXL3. True if it has also added up `outputs`, which it does only if they are not null.
bool run_trellis_experts(Context& context, const Routing& routing, ExpertProducts products,
                         const ExpertOutputs* outputs);

}  // namespace lockstep::cuda
