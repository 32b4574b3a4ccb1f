// The routed experts of many rows: one launch routes them and groups their tokens by expert, and two multiply.
#include <utility>

#include "backends/cuda/experts/deal.cuh"
#include "backends/cuda/experts/experts.h"
#include "backends/cuda/experts/route.cuh"
#include "backends/cuda/matmul/piped.h"
#include "backends/cuda/trellis/trellis.h"

namespace lockstep::cuda {
namespace {

// Up to this many tokens an expert, reading some experts twice is quicker than the wide kernel.
constexpr int kMostNarrowMean = 10;
constexpr int kRoutingWarps = 8;
constexpr int kDealtTokens = 4;  // of a group, since a block holds two

// The sum over this thread and those before it in the warp.
__device__ int running_total(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int before = __shfl_up_sync(kWholeWarp, value, distance);
    if (thread_in_warp() >= distance) value += before;
  }
  return value;
}

// Where the experts' tokens go, in groups of up to `tokens`.
struct GroupList {
  Group* groups = nullptr;
  Touched* touched = nullptr;  // if it is not null, in place of `groups`
  int32_t* used = nullptr;     // gets the number of groups; if it is null, the rest of `most` are emptied
  int most = 0;
  int tokens = 0;  // 0: there is no such list
};

// A warp routes each row and appends its pairs to their experts' lists, in no fixed order: a token's place in a group
// changes none of its sums. The block that ends last cuts the lists into groups. The blocks after
// `routing_blocks` run the shared expert's down projection.
template <bool Scaled>
struct RouteAndGroup : NarrowKernel<Scaled> {
  static constexpr int kWarps = kRoutingWarps;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kEach = kMostExperts / kThreads;
  Routing routing;
  int32_t* counters;  // one an expert, then one for the blocks
  int32_t* pairs;     // [experts][rows]
  GroupList lists[2];
  int routing_blocks;
  NarrowJob shared;

  [[nodiscard]] Footprint footprint() const {
    return {.writes = {routing.weights, counters, pairs, lists[0].groups, lists[0].touched, lists[1].groups,
                       shared.product.written()}};
  }

  __device__ void run(Turn turn) const {
    const int extra = static_cast<int>(blockIdx.x) - routing_blocks;
    if (extra >= 0) return shared.template run<Scaled, Output::Kind::kBf16>(turn, extra);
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
    const bool last = thread_index() == 0 && atomicAdd(&counters[kMostExperts], 1) == routing_blocks - 1;
    if (__syncthreads_or(last ? 1 : 0) != 0) cut_groups();
  }

  __device__ uint32_t packed_pairs(const Group& group) const {
    uint32_t packed = 0;
#pragma unroll
    for (int token = 0; token < kDealtTokens; ++token) {
      if (token < group.count) packed |= static_cast<uint32_t>(pairs[group.first + token] + 1) << 8 * token;
    }
    return packed;
  }

  __device__ void cut_groups() const {
    __threadfence();
    int tokens[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) tokens[i] = atomicExch(&counters[thread_index() * kEach + i], 0);
    if (thread_index() == 0) counters[kMostExperts] = 0;
    cut_groups(tokens, lists[0], dynamic_shared<int>());
    if (lists[1].tokens > 0) cut_groups(tokens, lists[1], dynamic_shared<int>() + kWarps);
  }

  __device__ void cut_groups(const int (&tokens)[kEach], const GroupList& list, int* warp_totals) const {
    const auto parts = [](int count, int size) { return small_quotient(count + size - 1, size); };
    int mine = 0;
#pragma unroll
    for (const int count : tokens) mine += parts(count, list.tokens);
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
      // The piped product's time follows a group's size, and a small one wastes its unpacking.
      int size = list.tokens;
      if (list.used != nullptr && tokens[i] > size) {
        const int spare = list.tokens % 16 == 0 ? 15 : 7;
        size = (parts(tokens[i], parts(tokens[i], size)) + spare) & ~spare;
      }
#pragma unroll 1
      for (int first = 0; first < tokens[i]; first += size) {
        const Group group{expert, expert * routing.row_count + first, min(size, tokens[i] - first)};
        if (list.touched != nullptr) {
          list.touched[place++] = {packed_pairs(group), expert, total};
        } else {
          list.groups[place++] = group;
        }
      }
    }
    if (list.touched != nullptr) {
      if (total == 0) list.touched->count = 0;
    } else if (list.used != nullptr) {
      *list.used = total;
    } else {
#pragma unroll 1
      for (int unused = total + thread_index(); unused < list.most; unused += kThreads) list.groups[unused] = {};
    }
  }
};

// Groups of up to eight tokens: a block takes some of one group's tiles.
template <Output::Kind K, bool Scaled>
struct GroupedExperts : NarrowKernel<Scaled> {
  static constexpr bool kKnowsGroupsEarly = K != Output::Kind::kGated;
  Product product;
  NarrowPlan plan;
  Groups groups;

  [[nodiscard]] Footprint footprint() const {
    const Groups early = kKnowsGroupsEarly ? groups : Groups{};
    return {.early_reads = {early.list, early.pairs, kKnowsGroupsEarly ? product.weights.bank_offsets : nullptr},
            .writes = {product.written(groups.pairs_per_row)}};
  }

  __device__ void run(Turn turn) const {
    if (!kKnowsGroupsEarly) turn.wait();
    const Group group = groups.list[blockIdx.y];
    if (group.count == 0) return kKnowsGroupsEarly ? turn.skip() : void();
    const int token = thread_in_warp() % 8;
    const int pair = token < group.count ? groups.pairs[group.first + token] : kNone;
    with_format<Scaled>(product.weights.format, [&](auto format) {
      const SharedAddress base = shared_base();
      NarrowProduct<decltype(format)::value> narrow(base, product.weights, plan);
      narrow.take_share(static_cast<int>(blockIdx.x), plan.tile_blocks);
      narrow.start_expert(uniform(group.expert));
      const NarrowInput input(base, decltype(format)::value, product.weights, plan);
      const int source = __shfl_sync(kWholeWarp, pair, warp_index() % 8);
      if (kKnowsGroupsEarly) turn.wait();
      if (warp_index() < group.count)
        input.fetch_by_warp(warp_index(), product.in.row(small_quotient(source, groups.pairs_per_row)));
      const int even = thread_in_warp() % 4 * 2;
      const RowSink<K> sink(product.out, product.weights, group.expert, __shfl_sync(kWholeWarp, pair, even),
                            __shfl_sync(kWholeWarp, pair, even + 1));
      NarrowInput::wait();
      narrow.run(sink);
    });
  }
};

NarrowPlan plan_group(const Context& context, const Packed& weights) {
  // Smaller blocks pay more for their start, larger ones at the end.
  const size_t block_bytes = size_t{weights.slices > 1 ? 320U : 240U} << 10;
  return plan_narrow(context, weights, {kNarrowTokens, static_cast<int>(ceil_div(weights.bank_bytes(), block_bytes))});
}

template <Output::Kind K>
void multiply_groups(Context& context, const Product& product, const Groups& groups) {
  if (product.weights.is_trellis()) return multiply_trellis(context, product, groups);
  if (groups.tokens > kNarrowTokens) return multiply_wide(context, product, groups);
  const NarrowPlan plan = plan_group(context, product.weights);
  with_twin(product.weights.has_group_scales(), [&]<bool Scaled>() {
    launch(context, GroupedExperts<K, Scaled>{{}, product, plan, groups}, dim3(plan.tile_blocks, groups.most),
           plan.shared_bytes, 32 * std::max(plan.warps, kNarrowTokens));
  });
}

int pair_count(const Routing& routing) { return routing.row_count * routing.chosen; }
double mean_tokens(const Routing& routing) { return static_cast<double>(pair_count(routing)) / routing.count; }

int most_groups(const Routing& routing, int tokens) {
  return std::min(pair_count(routing), (pair_count(routing) + routing.count * (tokens - 1)) / tokens);
}

// Cuts groups into one or two lists, and returns the experts' lists of pairs. The shared expert's
// down projection runs in the same launch where that pays, and is then emptied.
const int32_t* route_and_group(Context& context, const Routing& routing, Product& shared_down, const GroupList& first,
                               const GroupList& second = {}) {
  auto* pairs = context.scratch<int32_t>(static_cast<size_t>(routing.count) * routing.row_count);
  const int blocks = ceil_div(routing.row_count, kRoutingWarps);
  NarrowJob shared;
  if (!shared_down.in.empty()) {
    const NarrowPlan plan =
        plan_narrow(context, shared_down.weights,
                    {.tokens = routing.row_count, .blocks = context.multiprocessors(), .most_warps = kRoutingWarps});
    if (narrow_pays(plan, shared_down.weights)) shared = {std::exchange(shared_down, {}), plan};
  }
  with_twin(shared.product.weights.has_group_scales(), [&]<bool Scaled>() {
    launch(context, RouteAndGroup<Scaled>{{}, routing, context.counters(), pairs, {first, second}, blocks, shared},
           blocks + shared.plan.blocks(), std::max(kRoutingWarps * kRoutingBytes, shared.plan.shared_bytes));
  });
  return pairs;
}

// False, with nothing launched, if the rows are too many or too wide.
bool run_dealt(Context& context, const Routing& routing, ExpertProducts& products) {
  if (pair_count(routing) > kMostDealtPairs || mean_tokens(routing) > kDealtTokens / 2) return false;
  const int most = most_groups(routing, kDealtTokens);
  const int blocks = 2 * context.multiprocessors();
  const DealtProduct up(context, products.up, most, blocks, kDealtTokens, routing.chosen);
  const DealtProduct down(context, products.down, most, blocks, kDealtTokens, 1);
  if (!up.fits() || !down.fits()) return false;
  auto* touched = context.scratch<Touched>(most);
  route_and_group(context, routing, products.shared_down, {.touched = touched, .tokens = kDealtTokens});
  multiply_dealt(context, up, touched);
  products.between();
  multiply_dealt(context, down, touched);
  return true;
}

// False, with nothing launched, if the rows are too few or the products do not suit that kernel.
bool run_piped(Context& context, const Routing& routing, ExpertProducts& products) {
  constexpr int kLeastMeanTokens = 10;
  if (mean_tokens(routing) < kLeastMeanTokens || !suits_piped(products.up) || !suits_piped(products.down)) return false;
  const auto list_for = [&](const Product& product) {
    const int tokens = piped_group_tokens(context, product, mean_tokens(routing));
    const int most = most_groups(routing, tokens);
    return GroupList{context.scratch<Group>(most), nullptr, context.scratch<int32_t>(1), most, tokens};
  };
  const GroupList up = list_for(products.up);
  const GroupList down = list_for(products.down);
  const int32_t* pairs = route_and_group(context, routing, products.shared_down, up, down);
  multiply_piped(context, products.up, {up.groups, pairs, up.most, up.tokens, routing.chosen}, up.used);
  products.between();
  multiply_piped(context, products.down, {down.groups, pairs, down.most, down.tokens, 1}, down.used);
  return true;
}

void run_by_group(Context& context, const Routing& routing, ExpertProducts& products) {
  const auto fits = [&](const Product& product) { return plan_group(context, product.weights).token_groups == 1; };
  const bool narrow = mean_tokens(routing) <= kMostNarrowMean && fits(products.up) && fits(products.down);
  const bool is_trellis = products.up.weights.is_trellis();
  if (is_trellis != products.down.weights.is_trellis())
    fail("the CUDA backend needs all of an expert in EXL3, or none");
  const int tokens = is_trellis ? trellis_group_tokens(mean_tokens(routing))
                     : narrow   ? kNarrowTokens
                                : wide_group_tokens(mean_tokens(routing));
  const int most = most_groups(routing, tokens);
  auto* list = context.scratch<Group>(most);
  const int32_t* pairs =
      route_and_group(context, routing, products.shared_down, {.groups = list, .most = most, .tokens = tokens});
  multiply_groups<Output::Kind::kGated>(context, products.up, {list, pairs, most, tokens, routing.chosen});
  products.between();
  multiply_groups<Output::Kind::kBf16>(context, products.down, {list, pairs, most, tokens, 1});
}

}  // namespace

void run_grouped_experts(Context& context, const Routing& routing, ExpertProducts products) {
  if (!run_dealt(context, routing, products) && !run_piped(context, routing, products))
    run_by_group(context, routing, products);
  if (!products.shared_down.in.empty()) multiply(context, {&products.shared_down, 1});
}

}  // namespace lockstep::cuda
