// The routed experts of many rows: one launch routes them and groups their tokens by expert, and two multiply.
#include "backends/cuda/experts.h"
#include "backends/cuda/narrow.cuh"
#include "backends/cuda/route.cuh"

namespace lockstep::cuda {
namespace {

// The sum over this thread and those before it in the warp.
__device__ int running_total(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int before = __shfl_up_sync(kWholeWarp, value, distance);
    if (thread_in_warp() >= distance) value += before;
  }
  return value;
}

// A warp routes each row and appends its pairs to their experts' lists, in no fixed order: a token's place in a group
// changes none of its sums. The block that ends last cuts the lists into groups.
struct RouteAndGroup : Kernel {
  static constexpr int kThreads = 256;
  static constexpr int kWarps = kThreads / 32;
  static constexpr int kEach = kMostExperts / kThreads;
  static constexpr int kMaxSharedBytes = kWarps * kRoutingBytes;
  Routing routing;
  int32_t* counters;  // one an expert, then one for the blocks
  int32_t* pairs;     // [experts][rows]
  Group* groups;
  int most_groups;
  int group_tokens;

  __device__ void run(Turn turn) const {
    turn.wait();
    const auto row = static_cast<int>(blockIdx.x * kWarps + warp_index());
    if (row < routing.row_count && routing.live(row)) {
      const int expert = routing.choose(routing.logits_of(row), shared_base() + warp_index() * kRoutingBytes);
      const int place = expert != kNone ? atomicAdd(&counters[expert], 1) : 0;
      const float weight = routing.weigh(routing.logits_of(row), expert);
      if (expert != kNone) {
        pairs[expert * routing.row_count + place] = row * routing.chosen + thread_in_warp();
        routing.weights[row * routing.chosen + thread_in_warp()] = weight;
      }
    }
    __threadfence();
    __syncthreads();
    const bool last = thread_index() == 0 && atomicAdd(&counters[kMostExperts], 1) == static_cast<int>(gridDim.x) - 1;
    if (__syncthreads_or(last ? 1 : 0) != 0) cut_groups();
  }

  __device__ void cut_groups() const {
    __threadfence();
    int tokens[kEach];
    int mine = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      tokens[i] = atomicExch(&counters[thread_index() * kEach + i], 0);
      mine += small_quotient(tokens[i] + group_tokens - 1, group_tokens);
    }
    if (thread_index() == 0) counters[kMostExperts] = 0;
    int* warp_totals = dynamic_shared<int>();
    int place = running_total(mine) - mine;
    if (thread_in_warp() == 31) warp_totals[warp_index()] = place + mine;
    __syncthreads();
    int total = 0;
    for (int warp = 0; warp < kWarps; ++warp) {
      place += warp < warp_index() ? warp_totals[warp] : 0;
      total += warp_totals[warp];
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int expert = thread_index() * kEach + i;
#pragma unroll 1
      for (int first = 0; first < tokens[i]; first += group_tokens) {
        groups[place++] = {expert, expert * routing.row_count + first, min(group_tokens, tokens[i] - first)};
      }
    }
#pragma unroll 1
    for (int unused = total + thread_index(); unused < most_groups; unused += kThreads) groups[unused] = {};
  }
};

// Groups of up to eight tokens: a block takes some of one group's tiles.
template <Output::Kind K>
struct GroupedExperts : NarrowKernel {
  Product product;
  NarrowPlan plan;
  Groups groups;

  __device__ void run(Turn turn) const {
    turn.wait();
    const Group group = groups.list[blockIdx.y];
    if (group.count == 0) return;
    const int token = thread_in_warp() % 8;
    const int pair = token < group.count ? groups.pairs[group.first + token] : kNone;
    with_format(product.weights.format, [&](auto format) {
      const SharedAddress base = shared_base();
      NarrowProduct<decltype(format)::value> narrow(base, product.weights, plan);
      narrow.take_share(static_cast<int>(blockIdx.x), plan.tile_blocks);
      const NarrowInput input(base, product.weights, plan);
      const int source = __shfl_sync(kWholeWarp, pair, warp_index() % 8);
      if (warp_index() < group.count)
        input.fetch_by_warp(warp_index(), product.in.row(small_quotient(source, groups.pairs_per_row)));
      narrow.start(uniform(group.expert), false);
      const int even = thread_in_warp() % 4 * 2;
      const RowSink<K> sink(product.out, product.weights, group.expert, __shfl_sync(kWholeWarp, pair, even),
                            __shfl_sync(kWholeWarp, pair, even + 1));
      NarrowInput::wait();
      narrow.run(sink);
    });
  }
};

template <Output::Kind K>
void multiply_groups(Context& context, const Product& product, const NarrowPlan& plan, const Groups& groups) {
  if (groups.tokens > kNarrowTokens) return multiply_wide(context, product, groups);
  launch(context, GroupedExperts<K>{{}, product, plan, groups}, dim3(plan.tile_blocks, groups.most), plan.shared_bytes,
         32 * std::max(plan.warps, kNarrowTokens));
}

NarrowPlan plan_group(const Context& context, const Packed& weights) {
  constexpr size_t kBlockBytes = size_t{320} << 10;  // smaller blocks pay more for their start, larger ones at the end
  return plan_narrow(context, weights, {kNarrowTokens, static_cast<int>(ceil_div(weights.bank_bytes(), kBlockBytes))});
}

}  // namespace

void run_grouped_experts(Context& context, const Routing& routing, const ExpertProducts& products) {
  const int pairs = routing.row_count * routing.chosen;
  const double mean_tokens = static_cast<double>(pairs) / routing.count;
  const NarrowPlan up = plan_group(context, products.up.weights);
  const NarrowPlan down = plan_group(context, products.down.weights);
  const bool narrow = mean_tokens <= kNarrowTokens - 1 && up.token_groups == 1 && down.token_groups == 1;
  const int tokens = narrow ? kNarrowTokens : wide_group_tokens(mean_tokens);
  const int most = std::min(pairs, (pairs + routing.count * (tokens - 1)) / tokens);

  auto* list = context.scratch<Group>(most);
  auto* lists = context.scratch<int32_t>(static_cast<size_t>(routing.count) * routing.row_count);
  launch(context, RouteAndGroup{{}, routing, context.counters(), lists, list, most, tokens},
         ceil_div(routing.row_count, RouteAndGroup::kWarps));
  multiply_groups<Output::Kind::kGated>(context, products.up, up, {list, lists, most, tokens, routing.chosen});
  multiply_groups<Output::Kind::kBf16>(context, products.down, down, {list, lists, most, tokens, 1});
  if (!products.shared_down.in.empty()) multiply(context, {&products.shared_down, 1});
}

}  // namespace lockstep::cuda
