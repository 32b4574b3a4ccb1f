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

// Up to three products, such as a router, the shared expert's gate and its first matrix.
struct NarrowJobs {
  std::array<NarrowJob, 3> at;

  [[nodiscard]] LOCKSTEP_HOST_DEVICE int blocks_before(int job) const {
    return (job > 0 ? at[0].plan.blocks() : 0) + (job > 1 ? at[1].plan.blocks() : 0) +
           (job > 2 ? at[2].plan.blocks() : 0);
  }
  [[nodiscard]] Footprint footprint() const {
    return {.writes = {at[0].product.written(), at[1].product.written(), at[2].product.written()}};
  }
};

template <Twin T>
struct NarrowLinear : NarrowKernel<T> {
  NarrowJobs jobs;

  [[nodiscard]] Footprint footprint() const { return jobs.footprint(); }

  __device__ __forceinline__ void run(Turn turn) const {
    // A block that only holds its place writes the last one's values again.
    int block = min(static_cast<int>(blockIdx.x), jobs.blocks_before(3) - 1);
    const int index = block >= jobs.blocks_before(2) ? 2 : block >= jobs.blocks_before(1) ? 1 : 0;
    block -= jobs.blocks_before(index);
    const NarrowJob& job = jobs.at[index];
    if constexpr (T == Twin::kNone) {  // the twins' sink takes every kind
      if (job.product.out.kind == Output::Kind::kGated) return job.run<Twin::kNone, Output::Kind::kGated>(turn, block);
      if (job.product.out.kind == Output::Kind::kBf16) return job.run<Twin::kNone, Output::Kind::kBf16>(turn, block);
    }
    job.run<T, Output::Kind::kFloat, 0, false, true>(turn, block);
  }
};

// A router, and perhaps a second product, whose plans are short.
template <Output::Kind Second>
struct ShortLinear : NarrowKernel<> {
  static constexpr int kThreads = kHoldingThreads;
  NarrowJobs jobs;

  [[nodiscard]] Footprint footprint() const { return jobs.footprint(); }

  __device__ __forceinline__ void run(Turn turn) const {
    const int block = min(static_cast<int>(blockIdx.x), jobs.blocks_before(2) - 1);
    if (block < jobs.blocks_before(1))
      return jobs.at[0].run<Twin::kNone, Output::Kind::kFloat, kShortUnits, true>(turn, block);
    jobs.at[1].run<Twin::kNone, Second, kShortUnits, true>(turn, block - jobs.blocks_before(1));
  }
};

// One plain product of a single tile a team, such as a mixer's projections.
struct HoldingLinear : NarrowKernel<> {
  static constexpr int kThreads = kHoldingThreads;
  NarrowJob job;

  [[nodiscard]] Footprint footprint() const { return {.writes = {job.product.written()}}; }

  __device__ __forceinline__ void run(Turn turn) const {
    job.run<Twin::kNone, Output::Kind::kBf16, kHeldUnits>(turn,
                                                          min(static_cast<int>(blockIdx.x), job.plan.blocks() - 1));
  }
};

// A kernel that nearly fills the GPU gets exactly one block on each multiprocessor, so that the next one's blocks find
// the same room on each, and spread out evenly too.
void launch_narrow(Context& context, std::span<const NarrowJob> given, bool is_scaled) {
  NarrowJobs jobs;
  std::ranges::copy(given, jobs.at.begin());
  const int blocks = jobs.blocks_before(3);
  const int all = context.multiprocessors();
  const bool alone = context.alone_bytes() > 0 && blocks <= all && 2 * blocks > all;
  const int grid = alone ? all : blocks;
  // Three of a twin's smallest blocks would share a multiprocessor, and leave others idle.
  const bool in_pairs = is_scaled && context.hopper() && blocks > all;
  int shared_bytes = alone ? context.alone_bytes() : in_pairs ? kHopperPairBytes : 0;
  int threads = kHoldingThreads;
  for (const NarrowJob& job : given) {
    shared_bytes = std::max(shared_bytes, job.plan.shared_bytes);
    threads = std::max(threads, 32 * job.plan.warps);
  }
  if (is_scaled) {
    Twin twin = Twin::kSmall;
    for (const NarrowJob& job : given) twin = std::max(twin, twin_for(job.product.weights));
    return with_scaled_twin(twin, [&]<Twin T>() {
      launch(context, NarrowLinear<T>{{}, jobs}, grid, shared_bytes, threads);
    });
  }
  const auto is_short = [](const NarrowJob& job, Output::Kind kind) {
    return job.plan.is_short && job.product.out.kind == kind;
  };
  if (threads == kHoldingThreads && given.size() <= 2 && is_short(given.front(), Output::Kind::kFloat)) {
    if (is_short(given.back(), Output::Kind::kGated))
      return launch(context, ShortLinear<Output::Kind::kGated>{{}, jobs}, grid, shared_bytes);
    if (is_short(given.back(), Output::Kind::kFloat))
      return launch(context, ShortLinear<Output::Kind::kFloat>{{}, jobs}, grid, shared_bytes);
  }
  if (threads == kHoldingThreads && given.size() == 1 && given[0].product.out.kind == Output::Kind::kBf16 &&
      given[0].plan.can_hold) {
    return launch(context, HoldingLinear{{}, given[0]}, grid, shared_bytes);
  }
  launch(context, NarrowLinear<Twin::kNone>{{}, jobs}, grid, shared_bytes, threads);
}

}  // namespace

void multiply(Context& context, std::span<const Product> products) {
  const bool has_scaled =
      std::ranges::any_of(products, [](const Product& product) { return product.weights.has_group_scales(); });
  std::vector<NarrowJob> waiting[2];  // for the kernel, and for its twin
  const auto launch_waiting = [&](bool is_scaled) {
    const std::vector<NarrowJob> jobs = std::exchange(waiting[is_scaled ? 1 : 0], {});
    if (!jobs.empty()) launch_narrow(context, jobs, is_scaled);
  };
  for (const Product& product : products) {
    if (product.weights.is_trellis() || multiply_split(context, product)) continue;
    const bool is_scaled = has_scaled && suits_twin(true, product.weights);
    const NarrowPlan plan = plan_narrow(context, product.weights,
                                        {.tokens = product.in.count,
                                         .blocks = context.multiprocessors(),
                                         .most_warps = is_scaled ? kScaledWarps : kNarrowWarps});
    if (!narrow_pays(plan, product.weights)) {
      multiply_wide(context, product);
      continue;
    }
    std::vector<NarrowJob>& jobs = waiting[is_scaled ? 1 : 0];
    jobs.push_back({product, plan});
    if (jobs.size() == NarrowJobs().at.size()) launch_waiting(is_scaled);
  }
  launch_waiting(false);
  launch_waiting(true);
  // EXL3's go last, so that their inputs are turned beside the others.
  const auto is_trellis = [](const Product& product) { return product.weights.is_trellis(); };
  bool is_ready = !std::ranges::all_of(products, is_trellis);
  for (const Product& product : products) {
    if (is_trellis(product)) multiply_trellis(context, product, std::exchange(is_ready, true));
  }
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
