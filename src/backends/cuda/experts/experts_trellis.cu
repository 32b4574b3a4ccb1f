// Experts in EXL3. With few tokens a group the shared expert joins the routed ones' launches, and each launch that
// turns outputs back also does what follows.
#include <utility>

#include "backends/cuda/experts/combine.cuh"
#include "backends/cuda/experts/experts.h"
#include "backends/cuda/experts/grouping.cuh"
#include "backends/cuda/trellis/turn.cuh"

namespace lockstep::cuda {
namespace {

// Grid: rows; `Runs` of their outputs. A warp turns one expert's back, the shared one's last, and then adds up a run.
template <int Runs, bool AreApart>
struct TurnAndCombine : Kernel {
  static constexpr int kThreads = 32 * (kMostChosen + 1);
  TrellisTasks tasks;
  ExpertOutputs all;

  [[nodiscard]] Footprint footprint() const {
    const TrellisTask& first = tasks.at[0];
    return {
        .early_reads = {all.routing.rows, all.routing.logits, first.groups.experts, first.product.weights.bank_offsets},
        .writes = {all.routed, all.shared, all.out},
        .releases_early = true};
  }

  __device__ static int first_run() { return static_cast<int>(blockIdx.y) * Runs; }
  __device__ static int own_column(int run) { return (first_run() + run) * kTurnedValues + 4 * thread_in_warp(); }

  __device__ __forceinline__ void turn_back(Turn turn, const TrellisTask& task, int row) const {
    const std::byte* bank = row < task.rows() ? task.bank_of_row(row) : nullptr;
    if (bank == nullptr) return turn.wait();
    const int last = task.all_runs() - 1 - first_run();
    const uint2* own_scales = task.own_scales(bank, TrellisPlace::slot_of(bank, 0), task.input_runs() + first_run());
    uint2 scales[Runs];
#pragma unroll
    for (int i = 0; i < Runs; ++i) scales[i] = own_scales[32 * min(i, last)];
    Bf16* to = static_cast<Bf16*>(task.product.out.data) + int64_t{row} * task.product.out.stride + own_column(0);
    compute_now(to);
    turn.wait();
    float4 sums[Runs];
#pragma unroll
    for (int i = 0; i < Runs; ++i) sums[i] = task.own_sums<AreApart>(row, first_run() + min(i, last));
#pragma unroll
    for (int i = 0; i < Runs; ++i) {
      const uint2 four = RunShare::turned_back(sums[i], scales[i]).as_bf16();
      if (own_column(i) < all.out.width) *reinterpret_cast<uint2*>(to + i * kTurnedValues) = four;
    }
  }

  __device__ void run(Turn turn) const {
    using Own = Combination<uint2>;
    turn.release_early();
    const auto row = static_cast<int>(blockIdx.x);
    const int warp = warp_index();
    const int column = own_column(warp);
    Own own(all, row, column);
    const int chosen = all.routing.chosen;
    const bool is_routed = warp < chosen;
    warp > chosen ? turn.wait() : turn_back(turn, tasks.at[is_routed ? 0 : 1], is_routed ? row * chosen + warp : row);
    __syncthreads();
    if (warp >= Runs || column >= all.out.width) return;
    const auto last = all.shared.empty() ? Own::Words{} : Own::load(all.shared.row(row) + column);
    own.write([&] { return last; });
  }
};

template <int Runs, bool AreApart>
void turn_and_combine(Context& context, const TrellisTasks& tasks, const ExpertOutputs& all) {
  launch(context, TurnAndCombine<Runs, AreApart>{{}, tasks, all},
         dim3(all.out.count, ceil_div(tasks.at[0].all_runs(), Runs)), 0, 32 * std::max(all.routing.chosen + 1, Runs));
}

}  // namespace

bool run_trellis_experts(Context& context, const Routing& routing, ExpertProducts products,
                         const ExpertOutputs* outputs) {
  if (products.up.weights.is_trellis() != products.down.weights.is_trellis())
    fail("the CUDA backend needs all of an expert in EXL3, or none");
  if (products.gate_shared) products.gate_shared(false);
  const int tokens = trellis_group_tokens(mean_tokens(routing));
  const bool are_few = tokens == kFewTrellisTokens;
  const int most = most_groups(routing, tokens);
  const GroupList list{context.scratch<Group>(most), nullptr, context.scratch<int32_t>(1), most, tokens};
  auto* experts = context.scratch<int32_t>(pair_count(routing));
  const int32_t* pairs = route_and_group(context, routing, list, {}, experts);
  const auto tasks_of = [&](const Product& routed, int pairs_per_row, Product& shared) {
    return TrellisTasks{{{routed, {{list.groups, pairs, most, tokens, pairs_per_row}, list.used, experts}},
                         {are_few && shared.weights.is_trellis() ? std::exchange(shared, {}) : Product{}}}};
  };
  TrellisTasks up = tasks_of(products.up, routing.chosen, products.shared_up);
  TrellisTasks down = tasks_of(products.down, 1, products.shared_down);

  turn_inputs(context, up, false);
  multiply_turned(context, up);
  if (are_few && !products.needs_between && up.at[1].rows() == down.at[1].rows()) {
    turn_between(context, up, down);
    multiply_if_left(context, products.shared_up);
  } else {
    turn_outputs(context, up);
    multiply_if_left(context, products.shared_up);
    products.between();
    turn_inputs(context, down, false);
  }
  multiply_turned(context, down);
  if (are_few && outputs != nullptr && products.shared_down.in.empty()) {
    (down.are_apart() ? turn_and_combine<1, true> : turn_and_combine<5, false>)(context, down, *outputs);
    return true;
  }
  turn_outputs(context, down);
  multiply_if_left(context, products.shared_down);
  return false;
}

}  // namespace lockstep::cuda
