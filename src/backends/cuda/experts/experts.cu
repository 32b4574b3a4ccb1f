// The mixture of experts. Tokens are grouped by expert, so each touched expert's weights are read once. Every expert's
// output is rounded to bf16; a row then adds its own in rank order, and the shared one last.
#include "backends/cuda/experts/experts.h"

#include <utility>

#include "backends/cuda/experts/combine.cuh"
#include "backends/cuda/experts/expert_cache.h"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/matmul/narrow_plan.h"
#include "backends/cuda/ops/adapt.h"
#include "backends/cuda/ops/ops.h"
#include "backends/cuda/ops/share.h"

namespace lockstep::cuda {
namespace {

// A thread adds two columns, since with one row the time is that of its own instructions; with many it adds eight.
template <typename Chunk>
struct CombineExperts : Kernel {
  using Own = Combination<Chunk>;
  static constexpr int kThreads = 128;
  ExpertOutputs all;

  [[nodiscard]] Footprint footprint() const {
    return {.early_reads = {all.routing.rows, all.routing.logits}, .writes = {all.out}, .releases_early = true};
  }

  __device__ void run(Turn turn) const {
    turn.release_early();
    const auto row = static_cast<int>(blockIdx.x);
    const auto column = static_cast<int>(blockIdx.y * kThreads + threadIdx.x) * 2 * Own::kWords;
    Own own(all, row, column);
    turn.wait();
    if (column >= all.out.width) return;
    const auto last = all.shared.empty() ? typename Own::Words{} : Own::load(all.shared.row(row) + column);
    own.write([&] { return last; });
  }
};

// Grid: rows.
struct NoteRoutes : Kernel {
  static constexpr int kThreads = 32;
  static constexpr int kMaxSharedBytes = kRoutingBytes;
  Routing routing;
  Batch batch;
  RouteNotes notes;

  [[nodiscard]] Footprint footprint() const { return {.writes = {batch.memory.pages + notes.offset}}; }

  __device__ void run(Turn turn) const {
    turn.wait();
    const auto row = static_cast<int>(blockIdx.x);
    if (!routing.live(row)) return;
    const int expert = routing.choose(routing.logits_of(row), shared_base());
    if (thread_in_warp() < routing.chosen)
      notes.of(batch, batch.rows[row])[thread_in_warp()] = static_cast<uint16_t>(expert);
  }
};

template <typename Chunk>
void combine(Context& context, const ExpertOutputs& all) {
  using Combine = CombineExperts<Chunk>;
  launch(context, Combine{{}, all},
         dim3(all.out.count, ceil_div(all.out.width, 2 * Combine::Own::kWords * Combine::kThreads)));
}

}  // namespace

void run(Context& context, const op::MixExperts& call) {
  const auto& [experts, batch, in, out] = call;
  if (experts.count > kMostExperts || experts.chosen > kMostChosen) {
    fail("the CUDA backend chooses up to {} of up to {} experts, found {} of {}", kMostChosen, kMostExperts,
         experts.chosen, experts.count);
  }
  const int pairs = in.count * experts.chosen;
  const int stride = kMostExperts + 8;
  auto* logits = context.scratch<float>(static_cast<size_t>(in.count) * stride);
  const Routing routing{logits,         batch.rows,       context.scratch<float>(pairs),
                        in.count,       stride,           experts.count,
                        experts.chosen, experts.normalize};
  const RowsView hidden = scratch_hidden(context, experts.routed, pairs);
  const ColumnSplit& split = experts.routed.hidden;
  const RowsView own = own_columns(context, split, hidden);
  const RowsView routed = context.scratch_rows(pairs, out.width);
  ExpertProducts products{{packed_of(*experts.routed.gate_up), in, Output::of(own, Output::Kind::kGated)},
                          {packed_of(*experts.routed.down), hidden, Output::of(routed)}};

  std::vector<Product> first = band_products(*experts.router, in, {Output::Kind::kFloat, logits, stride});
  RowsView shared;
  if (experts.shared.gate_up) {
    const RowsView shared_hidden = scratch_hidden(context, experts.shared, in.count);
    shared = context.scratch_rows(in.count, out.width);
    if (experts.shared.gate_up_adaptation->applies(batch)) {
      first.push_back(ungated_product(context, experts.shared, in, shared_hidden));
      products.gate_shared = [&, ungated = first.back(), shared_hidden](bool has_ended) {
        adapt_and_gate(context, call.experts.shared, call.batch.rows, ungated, shared_hidden, has_ended);
      };
    } else {
      products.shared_up = {packed_of(*experts.shared.gate_up), in, Output::of(shared_hidden, Output::Kind::kGated)};
      // With few rows it costs nothing beside the router. In EXL3 it joins the routed experts.
      if (in.count <= kNarrowTokens && !(products.up.weights.is_trellis() && products.shared_up.weights.is_trellis()))
        first.push_back(std::exchange(products.shared_up, {}));
    }
    products.shared_down = {packed_of(*experts.shared.down), shared_hidden, Output::of(shared)};
  }
  multiply(context, first);
  const auto& bank = static_cast<const PackedMatrix&>(*experts.routed.gate_up);
  if (bank.cache) bank.cache->fetch(bank.cached_layer, routing, in, stride);
  products.between = [&] {
    if (bank.cache) bank.cache->end_product();
    share_columns(context, split, own, hidden);
  };
  products.needs_between = bank.cache != nullptr || split.is_split();
  const ExpertOutputs outputs{routing, routed, shared, out};
  const Adaptation& adaptation = *experts.shared.down_adaptation;
  const bool is_adapted = adaptation.applies(batch);
  const bool is_trellis = products.up.weights.is_trellis() || products.down.weights.is_trellis();
  const bool combined = is_trellis && run_trellis_experts(context, routing, products, is_adapted ? nullptr : &outputs);
  const bool few = !is_trellis && run_few_experts(context, routing, products);
  if (!is_trellis && !few) run_grouped_experts(context, routing, products);
  if (bank.cache) bank.cache->end_product();
  if (experts.notes.applies(batch)) launch(context, NoteRoutes{{}, routing, batch, experts.notes}, in.count);
  if (is_adapted) {
    if (few) return adapt_and_combine(context, adaptation, products.shared_down.in, outputs);
    run(context, op::Adapt{adaptation, batch, products.shared_down.in, shared});
  }
  if (!combined) (few ? combine<uint32_t> : combine<uint4>)(context, outputs);
}

}  // namespace lockstep::cuda
