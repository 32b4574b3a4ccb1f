// The routed experts of many rows: one launch routes them and groups their tokens by expert, and two multiply.
#include <utility>

#include "backends/cuda/experts/deal.cuh"
#include "backends/cuda/experts/experts.h"
#include "backends/cuda/experts/grouping.cuh"
#include "backends/cuda/matmul/piped.h"

namespace lockstep::cuda {
namespace {

// Up to this many tokens an expert, reading some experts twice is quicker than the wide kernel.
constexpr int kMostNarrowMean = 10;

// Groups of up to eight tokens: a block takes some of one group's tiles. The last groups are cut into more blocks, so
// that all multiprocessors end together. The first blocks make the shared expert's product.
template <Output::Kind K, Twin T>
struct GroupedExperts : NarrowKernel<T> {
  static constexpr bool kKnowsGroupsEarly = K != Output::Kind::kGated;
  Product product;
  NarrowPlan plan;
  Groups groups;
  const int32_t* used;
  int last_groups;
  int last_blocks;  // of each of those
  NarrowJob shared;

  [[nodiscard]] Footprint footprint() const {
    const Groups early = kKnowsGroupsEarly ? groups : Groups{};
    return {.early_reads = {early.list, early.pairs, kKnowsGroupsEarly ? used : nullptr,
                            kKnowsGroupsEarly ? product.weights.bank_offsets : nullptr},
            .writes = {product.written(groups.pairs_per_row), shared.product.written()}};
  }

  __device__ __forceinline__ void run(Turn turn) const {
    const int index = static_cast<int>(blockIdx.x) - shared.plan.blocks();
    if (index < 0) return shared.template run<T, K>(turn, static_cast<int>(blockIdx.x));
    if (!kKnowsGroupsEarly) turn.wait();
    const int all = *used;
    const int coarse = max(all - last_groups, 0);
    const bool is_last = index >= coarse * plan.tile_blocks;
    const int parts = is_last ? last_blocks : plan.tile_blocks;
    const int block = index - (is_last ? coarse * plan.tile_blocks : 0);
    const int quotient = small_quotient(block, parts);
    if (is_last && coarse + quotient >= all) return kKnowsGroupsEarly ? turn.skip() : void();
    const Group group = groups.list[(is_last ? coarse : 0) + quotient];
    const int token = thread_in_warp() % 8;
    const int pair = token < group.count ? groups.pairs[group.first + token] : kNone;
    with_format<T>(product.weights.format, [&](auto format) LOCKSTEP_INLINED {
      const SharedAddress base = shared_base();
      NarrowProduct<decltype(format)::value, T, 0, false, T != Twin::kNone> narrow(base, product.weights, plan);
      narrow.take_share(uniform(block - quotient * parts), uniform(parts));
      narrow.start_expert(uniform(group.expert));
      const NarrowInput input(base, decltype(format)::value, product.weights, plan);
      const int source = __shfl_sync(kWholeWarp, pair, warp_index() % 8);
      if (kKnowsGroupsEarly) turn.wait();
      if (warp_index() < group.count)
        input.fetch_by_warp(warp_index(), product.in.row(small_quotient(source, groups.pairs_per_row)));
      const int even = thread_in_warp() % 4 * 2;
      const SinkOf<T, K> sink{product.out, product.weights, group.expert, __shfl_sync(kWholeWarp, pair, even),
                              __shfl_sync(kWholeWarp, pair, even + 1)};
      NarrowInput::wait();
      narrow.share_sums(base);
      narrow.run(sink);
    });
  }
};

NarrowPlan plan_group(const Context& context, const Packed& weights) {
  // Smaller blocks pay more for their start, larger ones at the end.
  const size_t block_bytes = size_t{weights.slices > 1 ? 640U : 480U} << 10;
  return plan_narrow(context, weights,
                     {.tokens = kNarrowTokens,
                      .blocks = static_cast<int>(ceil_div(weights.bank_bytes(), block_bytes)),
                      .own_bytes = weights.units * shared_sums_bytes(weights.layout)});
}

// One of the shared expert's products, as more blocks of the routed experts' kernel. It is taken if that pays.
NarrowJob take_beside(const Context& context, Product& shared, const Product& routed) {
  constexpr int kMostGroups = 32;
  const int groups = ceil_div(shared.in.count, kNarrowTokens);
  const bool is_scaled = routed.weights.has_group_scales();
  if (shared.in.empty() || !suits_twin(is_scaled, shared.weights)) return {};
  const NarrowPlan plan = plan_narrow(context, shared.weights,
                                      {.tokens = shared.in.count,
                                       .blocks = (groups <= 8 ? 8 : 4) * groups,
                                       .most_warps = is_scaled ? kScaledWarps : kNarrowWarps});
  // Each of its groups then costs about as much as a routed one.
  const bool is_small =
      plan.tokens > 0 && plan.token_groups <= kMostGroups && shared.weights.tiles <= 2 * routed.weights.tiles;
  return is_small || narrow_pays(plan, shared.weights) ? NarrowJob{std::exchange(shared, {}), plan} : NarrowJob{};
}

template <Output::Kind K>
void multiply_groups(Context& context, const Product& product, const Groups& groups, const int32_t* used,
                     Product& shared) {
  if (groups.tokens > kNarrowTokens) {
    multiply_wide(context, product, groups);
  } else {
    const NarrowJob beside = take_beside(context, shared, product);
    const NarrowPlan plan = plan_group(context, product.weights);
    const int last_groups = ceil_div(context.multiprocessors(), plan.tile_blocks);
    const int last_blocks = std::min(3 * plan.tile_blocks, product.weights.tiles);
    with_twin(twin_for(product.weights, beside.product.weights), [&]<Twin T>() {
      launch(context, GroupedExperts<K, T>{{}, product, plan, groups, used, last_groups, last_blocks, beside},
             beside.plan.blocks() + groups.most * plan.tile_blocks + last_groups * (last_blocks - plan.tile_blocks),
             std::max(plan.shared_bytes, beside.plan.shared_bytes),
             32 * std::max({plan.warps, beside.plan.warps, kNarrowTokens}));
    });
  }
  multiply_if_left(context, shared);
}

// False, with nothing launched, if the rows are too many or too wide.
bool run_dealt(Context& context, const Routing& routing, ExpertProducts& products) {
  if (pair_count(routing) > kMostDealtPairs || mean_tokens(routing) > kDealtTokens / 2) return false;
  const int most = most_groups(routing, kDealtTokens);
  ExpertProducts left = products;
  const NarrowJob shared_up = take_beside(context, left.shared_up, products.up);
  const NarrowJob shared_down = take_beside(context, left.shared_down, products.down);
  const int blocks = 2 * context.multiprocessors();
  const DealtProduct up(context, products.up, most, blocks - shared_up.plan.blocks(), kDealtTokens, routing.chosen);
  const DealtProduct down(context, products.down, most, blocks - shared_down.plan.blocks(), kDealtTokens, 1);
  if (!up.fits() || !down.fits()) return false;
  auto* touched = context.scratch<Touched>(most);
  multiply_if_left(context, left.shared_up);
  route_and_group(context, routing, {.touched = touched, .tokens = kDealtTokens});
  multiply_dealt(context, up, touched, shared_up);
  products.between();
  multiply_dealt(context, down, touched, shared_down);
  multiply_if_left(context, left.shared_down);
  return true;
}

// False, with nothing launched, if the rows are too few or the products do not suit that kernel.
bool run_piped(Context& context, const Routing& routing, ExpertProducts& products) {
  constexpr int kLeastMeanTokens = 10;
  if (mean_tokens(routing) < kLeastMeanTokens || !suits_piped(products.up) || !suits_piped(products.down)) return false;
  const auto list_for = [&](const Product& product) {
    const int tokens = piped_group_tokens(context, product, mean_tokens(routing));
    const int most = most_groups(routing, tokens);
    return GroupList{context.scratch<Group>(most), nullptr, context.scratch<int32_t>(1), most, tokens, true};
  };
  const GroupList up = list_for(products.up);
  const GroupList down = list_for(products.down);
  multiply_if_left(context, products.shared_up);
  const int32_t* pairs = route_and_group(context, routing, up, down);
  multiply_piped(context, products.up, {up.groups, pairs, up.most, up.tokens, routing.chosen}, up.used);
  products.between();
  multiply_piped(context, products.down, {down.groups, pairs, down.most, down.tokens, 1}, down.used);
  multiply_if_left(context, products.shared_down);
  return true;
}

void run_by_group(Context& context, const Routing& routing, ExpertProducts& products) {
  const auto fits = [&](const Product& product) { return plan_group(context, product.weights).token_groups == 1; };
  const bool narrow = mean_tokens(routing) <= kMostNarrowMean && fits(products.up) && fits(products.down);
  const int tokens = narrow ? kNarrowTokens : wide_group_tokens(mean_tokens(routing));
  const int most = most_groups(routing, tokens);
  auto* list = context.scratch<Group>(most);
  auto* used = context.scratch<int32_t>(1);
  const int32_t* pairs =
      route_and_group(context, routing, {.groups = list, .used = used, .most = most, .tokens = tokens});
  multiply_groups<Output::Kind::kGated>(context, products.up, {list, pairs, most, tokens, routing.chosen}, used,
                                        products.shared_up);
  products.between();
  multiply_groups<Output::Kind::kBf16>(context, products.down, {list, pairs, most, tokens, 1}, used,
                                       products.shared_down);
}

}  // namespace

void run_grouped_experts(Context& context, const Routing& routing, ExpertProducts products) {
  if (products.gate_shared) products.gate_shared(false);
  if (!run_dealt(context, routing, products) && !run_piped(context, routing, products))
    run_by_group(context, routing, products);
}

}  // namespace lockstep::cuda
