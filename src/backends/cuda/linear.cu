// Dense products: the choice of kernel, and the ops that are nothing more.
#include "backends/cuda/narrow.cuh"
#include "backends/cuda/ops.h"

namespace lockstep::cuda {
namespace {

// Up to two products, such as a router and a shared expert.
struct NarrowLinear : NarrowKernel {
  NarrowJob jobs[2];

  __device__ void run(Turn turn) const {
    const auto block = static_cast<int>(blockIdx.x);
    const bool second = block >= jobs[0].plan.blocks();
    jobs[second ? 1 : 0].run(turn, second ? block - jobs[0].plan.blocks() : block);
  }
};

}  // namespace

void multiply(Context& context, std::span<const Product> products) {
  NarrowLinear kernel{};
  int jobs = 0;
  const auto flush = [&] {
    const NarrowPlan& first = kernel.jobs[0].plan;
    const NarrowPlan& second = kernel.jobs[1].plan;
    launch(context, kernel, first.blocks() + second.blocks(), std::max(first.shared_bytes, second.shared_bytes));
    kernel = {};
    jobs = 0;
  };
  for (const Product& product : products) {
    const NarrowPlan plan = plan_narrow(context, product.weights, {product.in.count, context.multiprocessors()});
    if (!narrow_pays(plan, product.weights)) {
      multiply_wide(context, product);
      continue;
    }
    kernel.jobs[jobs++] = {product, plan};
    if (jobs == 2) flush();
  }
  flush();
}

std::vector<Product> band_products(const Matrix& matrix, Rows in, const Output& out) {
  std::vector<Product> products;
  for (const Band& band : bands_of(matrix)) products.push_back({band.packed, in, out.of_band(band)});
  return products;
}

void linear(Context& context, const Matrix& matrix, Rows in, Rows out) {
  multiply(context, band_products(matrix, in, Output::of(out)));
}

void mlp(Context& context, const Mlp& mlp, Rows in, Rows out) {
  const Rows hidden = scratch_hidden(context, mlp, in.count);
  const Product gate_up{packed_of(*mlp.gate_up), in, Output::of(hidden, Output::Kind::kGated)};
  multiply(context, {&gate_up, 1});
  linear(context, *mlp.down, hidden, out);
}

Rows scratch_hidden(Context& context, const Mlp& mlp, int rows) {
  const int width = mlp.down->columns();
  if (width % kRowAlignment != 0) fail("the CUDA backend needs an MLP width that is a multiple of 8, found {}", width);
  return context.scratch_rows(rows, width);
}

}  // namespace lockstep::cuda
