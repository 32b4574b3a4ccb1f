// Dense products: the choice of kernel, and the ops that are nothing more.
#include <algorithm>
#include <array>

#include "backends/cuda/matmul/narrow.cuh"
#include "backends/cuda/ops/adapt.h"
#include "backends/cuda/ops/ops.h"
#include "backends/cuda/ops/share.h"
#include "backends/cuda/trellis/trellis.h"

namespace lockstep::cuda {
namespace {

constexpr int kHoldingThreads = 256;  // few enough for 128 registers each

// A plain product, a gated one, or one of each, such as a router and a shared expert. `Short` is for those two.
template <bool Short, bool Scaled = false>
struct NarrowLinear : NarrowKernel<Scaled> {
  static constexpr int kThreads = Short ? kHoldingThreads : NarrowKernel<Scaled>::kThreads;
  static constexpr int kHeld = Short ? kShortUnits : 0;
  NarrowJob jobs[2];

  [[nodiscard]] Footprint footprint() const {
    return {.writes = {jobs[0].product.written(), jobs[1].product.written()}};
  }

  __device__ void run(Turn turn) const {
    // A block that only holds its place writes the last one's values again.
    const int block = min(static_cast<int>(blockIdx.x), jobs[0].plan.blocks() + jobs[1].plan.blocks() - 1);
    if (block >= jobs[0].plan.blocks())
      return jobs[1].template run<Scaled, Output::Kind::kGated, kHeld, Short>(turn, block - jobs[0].plan.blocks());
    if constexpr (!Short) {
      if (jobs[0].product.out.kind == Output::Kind::kBf16)
        return jobs[0].template run<Scaled, Output::Kind::kBf16>(turn, block);
    }
    jobs[0].template run<Scaled, Output::Kind::kFloat, kHeld, Short>(turn, block);
  }
};

// One plain product of a single tile a team, such as a mixer's projections.
struct HoldingLinear : NarrowKernel<> {
  static constexpr int kThreads = kHoldingThreads;
  NarrowJob job;

  [[nodiscard]] Footprint footprint() const { return {.writes = {job.product.written()}}; }

  __device__ void run(Turn turn) const {
    job.run<false, Output::Kind::kBf16, kHeldUnits>(turn, min(static_cast<int>(blockIdx.x), job.plan.blocks() - 1));
  }
};

// A kernel that nearly fills the GPU gets exactly one block on each multiprocessor, so that the next one's blocks find
// the same room on each, and spread out evenly too.
void launch_narrow(Context& context, const std::array<NarrowJob, 2>& jobs, bool is_scaled) {
  const NarrowPlan& first = jobs[0].plan;
  const NarrowPlan& second = jobs[1].plan;
  const int blocks = first.blocks() + second.blocks();
  const int all = context.multiprocessors();
  const bool alone = context.alone_bytes() > 0 && blocks <= all && 2 * blocks > all;
  const int grid = alone ? all : blocks;
  const int shared_bytes = std::max({first.shared_bytes, second.shared_bytes, alone ? context.alone_bytes() : 0});
  const int threads = 32 * std::max({first.warps, second.warps, 8});
  if (is_scaled) return launch(context, NarrowLinear<false, true>{{}, {jobs[0], jobs[1]}}, grid, shared_bytes, threads);
  const Output::Kind kind = jobs[0].product.out.kind;
  if (threads == kHoldingThreads && kind == Output::Kind::kFloat && first.is_short &&
      (second.is_short || second.blocks() == 0)) {
    return launch(context, NarrowLinear<true>{{}, {jobs[0], jobs[1]}}, grid, shared_bytes);
  }
  if (threads == kHoldingThreads && kind == Output::Kind::kBf16 && first.can_hold && second.blocks() == 0) {
    return launch(context, HoldingLinear{{}, jobs[0]}, grid, shared_bytes);
  }
  launch(context, NarrowLinear<false>{{}, {jobs[0], jobs[1]}}, grid, shared_bytes, threads);
}

}  // namespace

void multiply(Context& context, std::span<const Product> products) {
  const bool has_scaled =
      std::ranges::any_of(products, [](const Product& product) { return product.weights.has_group_scales(); });
  std::array<NarrowJob, 2> waiting[2] = {};  // for the kernel, and for its twin
  for (const Product& product : products) {
    if (product.weights.is_trellis()) {
      multiply_trellis(context, product);
      continue;
    }
    if (multiply_split(context, product)) continue;
    const bool is_scaled = has_scaled && suits_twin(true, product.weights);
    const NarrowPlan plan = plan_narrow(context, product.weights,
                                        {.tokens = product.in.count,
                                         .blocks = context.multiprocessors(),
                                         .most_warps = is_scaled ? kScaledWarps : kNarrowWarps});
    if (!narrow_pays(plan, product.weights)) {
      multiply_wide(context, product);
      continue;
    }
    std::array<NarrowJob, 2>& jobs = waiting[is_scaled ? 1 : 0];
    const int place = product.out.kind == Output::Kind::kGated ? 1 : 0;
    if (jobs[place].plan.blocks() > 0) launch_narrow(context, std::exchange(jobs, {}), is_scaled);
    jobs[place] = {product, plan};
  }
  launch_narrow(context, waiting[0], false);
  launch_narrow(context, waiting[1], true);
}

std::vector<Product> band_products(const Matrix& matrix, RowsView in, const Output& out) {
  std::vector<Product> products;
  for (const Band& band : bands_of(matrix)) products.push_back({band.packed, in, out.of_band(band)});
  return products;
}

void run(Context& context, const op::Linear& call) {
  const auto& [matrix, in, out] = call;
  multiply(context, band_products(matrix, in, Output::of(out)));
}

void run(Context& context, const op::ApplyMlp& call) {
  const auto& [mlp, batch, in, out] = call;
  const RowsView hidden = scratch_hidden(context, mlp, in.count);
  const RowsView own = own_columns(context, mlp.hidden, hidden);
  const Product gate_up{packed_of(*mlp.gate_up), in, Output::of(own, Output::Kind::kGated)};
  mlp.gate_up_adaptation->applies(batch) ? adapt_gate_up(context, mlp, batch, in, own)
                                         : multiply(context, {&gate_up, 1});
  share_columns(context, mlp.hidden, own, hidden);
  run(context, op::Linear{*mlp.down, hidden, out});
  if (mlp.down_adaptation->applies(batch)) run(context, op::Adapt{*mlp.down_adaptation, batch, hidden, out});
}

RowsView scratch_hidden(Context& context, const Mlp& mlp, int rows) {
  const int width = mlp.down->inputs();
  if (width % kRowAlignment != 0) fail("the CUDA backend needs an MLP width that is a multiple of 8, found {}", width);
  return context.scratch_rows(rows, width);
}

}  // namespace lockstep::cuda
