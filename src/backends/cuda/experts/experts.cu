// The mixture of experts. Tokens are grouped by expert, so each touched expert's weights are read once. Every expert's
// output is rounded to bf16; a row then adds its own in rank order, and the shared one last.
#include "backends/cuda/experts/experts.h"

#include "backends/cuda/experts/expert_cache.h"
#include "backends/cuda/experts/route.cuh"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/ops/adapt.h"
#include "backends/cuda/ops/ops.h"
#include "backends/cuda/ops/share.h"

namespace lockstep::cuda {
namespace {

// A thread adds two columns, since with one row the time is that of its own instructions; with many it adds eight.
template <typename Chunk>
struct CombineExperts : Kernel {
  static constexpr int kThreads = 128;
  static constexpr int kWords = sizeof(Chunk) / 4;
  static constexpr int kInFlight = 10;
  struct Words {
    alignas(Chunk) uint32_t at[kWords];
  };
  Routing routing;
  RowsView routed;
  RowsView shared;  // may be empty
  RowsView out;

  __device__ static Words load(const Bf16* from) { return *reinterpret_cast<const Words*>(from); }

  __device__ static void add(float (&total)[2 * kWords], float weight, const Words& words) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      total[2 * i] = fmaf(weight, low_float(words.at[i]), total[2 * i]);
      total[2 * i + 1] = fmaf(weight, high_float(words.at[i]), total[2 * i + 1]);
    }
  }

  [[nodiscard]] Footprint footprint() const {
    return {.early_reads = {routing.rows, routing.logits}, .writes = {out}, .releases_early = true};
  }

  __device__ void run(Turn turn) const {
    turn.release_early();
    const auto row = static_cast<int>(blockIdx.x);
    const auto column = static_cast<int>(blockIdx.y * kThreads + threadIdx.x) * 2 * kWords;
    const bool live = routing.live(row);
    const float gate = shared.empty() ? 0 : sigmoid(routing.logits_of(row)[routing.count]);
    const Bf16* outputs = routed.row(row * routing.chosen) + column;
    const float* weights = routing.weights + row * routing.chosen;
    Bf16* to = out.row(row) + column;
    compute_now(outputs);
    compute_now(weights);
    compute_now(to);
    turn.wait();
    if (column >= out.width) return;
    const Words last = shared.empty() ? Words{} : load(shared.row(row) + column);
    float total[2 * kWords] = {};
#pragma unroll 1
    for (int left = routing.chosen; left > 0;
         left -= kInFlight, outputs += kInFlight * routed.stride, weights += kInFlight) {
      Words values[kInFlight] = {};
      float factors[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (i >= left) continue;
        values[i] = load(outputs + i * routed.stride);
        factors[i] = weights[i];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) add(total, factors[i], values[i]);
    }
    add(total, gate, last);
    Words sums;
#pragma unroll
    for (int i = 0; i < kWords; ++i) sums.at[i] = live ? pack_bf16(total[2 * i], total[2 * i + 1]) : 0;
    *reinterpret_cast<Words*>(to) = sums;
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
void combine(Context& context, const Routing& routing, RowsView routed, RowsView shared, RowsView out) {
  using Combine = CombineExperts<Chunk>;
  launch(context, Combine{{}, routing, routed, shared, out},
         dim3(out.count, ceil_div(out.width, 2 * Combine::kWords * Combine::kThreads)));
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
      adapt_gate_up(context, experts.shared, batch, in, shared_hidden);
    } else {
      first.push_back({packed_of(*experts.shared.gate_up), in, Output::of(shared_hidden, Output::Kind::kGated)});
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
  const bool few = run_few_experts(context, routing, products);
  if (!few) run_grouped_experts(context, routing, products);
  if (bank.cache) bank.cache->end_product();
  if (const Adaptation& adaptation = *experts.shared.down_adaptation; adaptation.applies(batch))
    run(context, op::Adapt{adaptation, batch, products.shared_down.in, shared});
  if (experts.notes.applies(batch)) launch(context, NoteRoutes{{}, routing, batch, experts.notes}, in.count);
  (few ? combine<uint32_t> : combine<uint4>)(context, routing, routed, shared, out);
}

}  // namespace lockstep::cuda
