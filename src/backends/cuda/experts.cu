// The mixture of experts. Tokens are grouped by expert, so each touched expert's weights are read once. Every expert's
// output is rounded to bf16; a row then adds its own in rank order, and the shared one last.
#include "backends/cuda/narrow.cuh"
#include "backends/cuda/ops.h"
#include "backends/cuda/route.cuh"
#include "backends/cuda/tune.h"

namespace lockstep::cuda {
namespace {

// Thread t of each warp has the pair of token t % 8, or kNone.
__device__ void stage_pairs(const Product& product, const NarrowPlan& plan, int pair, int pairs_per_row) {
  const int row = pair == kNone ? kNone : pair / pairs_per_row;
  for (int token = 0; token < plan.tokens; ++token) {
    const int source = __shfl_sync(kWholeWarp, row, token);
    if (source != kNone) stage_input(plan, product.weights, token, product.in.row(source));
  }
  finish_staging();
}

__device__ RowSink pair_sink(const Output& out, int pair) {
  const int token = thread_in_warp() % 4 * 2;
  return {out, {__shfl_sync(kWholeWarp, pair, token), __shfl_sync(kWholeWarp, pair, token + 1)}};
}

struct Choices {
  uint32_t touched[kMostExperts / 32];
  int16_t experts[kNarrowTokens][kMostChosen];
};

// Up to eight rows. Every block routes them for itself, which is quicker than a launch for it, and the blocks are then
// dealt out over the touched experts. The down projection does that before its wait. Blocks past `routed_blocks` run
// the shared expert's down projection, while memory would idle during the routing.
template <bool Down>
struct FewExperts : NarrowKernel {
  Routing routing;
  Product product;
  NarrowPlan plan;
  int routed_blocks;
  NarrowJob shared;

  __device__ void run(Turn turn) const {
    const auto block = static_cast<int>(blockIdx.x);
    if (!Down && block >= routed_blocks) return shared.run(turn, block - routed_blocks);
    Choices& choices = *dynamic_shared<Choices>();
    const int row = warp_index();
    const bool routes = row < routing.row_count && routing.live(row);
    if (row < kNarrowTokens) choices.experts[row][thread_in_warp()] = kNone;
    if (row == 0) choices.touched[thread_in_warp()] = 0;
    __syncthreads();
    if (!Down) {
      turn.wait();
      for (int token = 0; token < routing.row_count; ++token)
        stage_input(plan, product.weights, token, product.in.row(token));
    }
    int chosen = kNone;
    if (routes) chosen = routing.choose(row, dynamic_shared() + plan.ring_offset + row * routing.scratch_bytes());
    if (chosen != kNone) {
      choices.experts[row][thread_in_warp()] = static_cast<int16_t>(chosen);
      atomicOr(&choices.touched[chosen / 32], 1U << chosen % 32);
    }
    finish_staging();
    if (!Down && routes && block == routed_blocks - 1) routing.weigh(row, chosen);

    const uint32_t word = choices.touched[thread_in_warp()];
    const int through = running_total(__popc(word));
    const int touched = __shfl_sync(kWholeWarp, through, 31);
    const int parts = min(routed_blocks / max(touched, 1), product.weights.tiles);
    const int index = block / parts;
    if (index >= touched) return Down ? turn.wait() : void();
    const int holder = __ffs(__ballot_sync(kWholeWarp, through > index)) - 1;
    const uint32_t bits = __shfl_sync(kWholeWarp, word, holder);
    const int wanted = __shfl_sync(kWholeWarp, through, holder) - index;  // counted from the top bit
    const int expert = holder * 32 + 31 - __clz(__ballot_sync(kWholeWarp, __popc(bits >> thread_in_warp()) == wanted));

    NarrowProduct narrow(product.weights, plan, expert, block % parts, parts);
    int pair = kNone;
    for (int rank = 0; rank < routing.chosen; ++rank) {
      if (choices.experts[thread_in_warp() % 8][rank] == expert) pair = thread_in_warp() % 8 * routing.chosen + rank;
    }
    if (Down) {
      turn.wait();
      stage_pairs(product, plan, pair, 1);
    } 
    narrow.run(pair_sink(product.out, pair));
  }
};

// A warp routes each row and appends its pairs to their experts' lists, in no fixed order: a token's place in a group
// changes none of its sums. The block that ends last cuts the lists into groups.
struct RouteAndGroup : Kernel {
  static constexpr int kThreads = 256;
  static constexpr int kWarps = kThreads / 32;
  static constexpr int kEach = kMostExperts / kThreads;
  static constexpr int kMaxSharedBytes = 72 * 1024;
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
      const int expert = routing.choose(row, dynamic_shared() + warp_index() * routing.scratch_bytes());
      if (expert != kNone) {
        pairs[expert * routing.row_count + atomicAdd(&counters[expert], 1)] = row * routing.chosen + thread_in_warp();
      }
      routing.weigh(row, expert);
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
      mine += ceil_div(tokens[i], group_tokens);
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
      for (int first = 0; first < tokens[i]; first += group_tokens) {
        groups[place++] = {expert, expert * routing.row_count + first, min(group_tokens, tokens[i] - first)};
      }
    }
    for (int unused = total + thread_index(); unused < most_groups; unused += kThreads) groups[unused] = {};
  }
};

// Groups of up to eight tokens: a block takes a run of one group's tiles.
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
    NarrowProduct narrow(product.weights, plan, group.expert, static_cast<int>(blockIdx.x), plan.tile_blocks);
    stage_pairs(product, plan, pair, groups.pairs_per_row);
    narrow.run(pair_sink(product.out, pair));
  }
};

struct CombineExperts : Kernel {
  static constexpr int kThreads = 64;
  static constexpr int kInFlight = 10;
  Routing routing;
  Rows routed;
  Rows shared;  // may be empty
  Rows out;

  __device__ void run(Turn turn) const {
    const auto row = static_cast<int>(blockIdx.x);
    const auto column = static_cast<int>(blockIdx.y * kThreads + threadIdx.x) * 8;
    const bool live = routing.live(row);
    turn.wait();
    if (column >= out.width) return;
    Octet total{};
    if (!live) return total.store(out.row(row) + column);
    const uint4 last = shared.empty() ? uint4{} : *reinterpret_cast<const uint4*>(shared.row(row) + column);
    const float gate = shared.empty() ? 0 : routing.logits_of(row)[routing.count];
    for (int first = 0; first < routing.chosen; first += kInFlight) {
      uint4 values[kInFlight] = {};
      float weights[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int pair = row * routing.chosen + first + i;
        if (first + i >= routing.chosen) continue;
        values[i] = *reinterpret_cast<const uint4*>(routed.row(pair) + column);
        weights[i] = routing.weights[pair];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) total = total.plus(weights[i], Octet::unpack(values[i]));
    }
    total.plus(sigmoid(gate), Octet::unpack(last)).store(out.row(row) + column);
  }
};

// The routed experts' two products, and the shared expert's second; `shared_down.in` is empty if there is none.
struct ExpertProducts {
  Product up;
  Product down;
  Product shared_down;
};

bool run_few(Context& context, const Routing& routing, const ExpertProducts& products) {
  const int rows = routing.row_count;
  if (rows > kNarrowTokens) return false;
  const int most_touched = std::min(rows * routing.chosen, routing.count);
  const int waves = tune("T_WAVES", 3 * most_touched > context.multiprocessors() ? 2 : 1);
  const int blocks = std::max(waves * context.multiprocessors(), most_touched);
  const NarrowWish wish{rows, blocks / most_touched, sizeof(Choices)};
  const NarrowPlan up = plan_narrow(context, products.up.weights, wish);
  const NarrowPlan down = plan_narrow(context, products.down.weights, wish);
  const auto shared_bytes = [&](const NarrowPlan& plan) {
    return std::max(plan.shared_bytes, plan.ring_offset + rows * routing.scratch_bytes());
  };
  if (up.token_groups != 1 || down.token_groups != 1 ||
      std::max(up.ring_offset, down.ring_offset) + rows * routing.scratch_bytes() > kPortableSharedBytes) {
    return false;
  }
  NarrowJob shared{products.shared_down};
  if (!products.shared_down.in.empty()) {
    shared.plan = plan_narrow(context, shared.product.weights,
                              {rows, std::max(1, context.multiprocessors() / tune("T_SHARED", 4))});
    if (shared.plan.tokens == 0) return false;
  }
  launch(context, FewExperts<false>{{}, routing, products.up, up, blocks, shared}, blocks + shared.plan.blocks(),
         std::max(shared_bytes(up), shared.plan.shared_bytes));
  launch(context, FewExperts<true>{{}, routing, products.down, down, blocks}, blocks, shared_bytes(down));
  return true;
}

NarrowPlan plan_group(const Context& context, const Packed& weights) {
  const size_t block_bytes = static_cast<size_t>(tune("T_GROUP_KB", 320)) * 1024;
  return plan_narrow(context, weights, {kNarrowTokens, static_cast<int>(ceil_div(weights.bank_bytes(), block_bytes))});
}

void run_grouped(Context& context, const Routing& routing, const ExpertProducts& products) {
  const int pairs = routing.row_count * routing.chosen;
  const double mean_tokens = static_cast<double>(pairs) / routing.count;
  const NarrowPlan up = plan_group(context, products.up.weights);
  const NarrowPlan down = plan_group(context, products.down.weights);
  const bool narrow = mean_tokens <= tune("T_NARROW_MEAN", 7) && up.token_groups == 1 && down.token_groups == 1;
  const int tokens = narrow ? kNarrowTokens : wide_group_tokens(mean_tokens);
  const int most = std::min(pairs, (pairs + routing.count * (tokens - 1)) / tokens);

  auto* list = context.scratch<Group>(most);
  auto* lists = context.scratch<int32_t>(static_cast<size_t>(routing.count) * routing.row_count);
  launch(context, RouteAndGroup{{}, routing, context.counters(), lists, list, most, tokens},
         ceil_div(routing.row_count, RouteAndGroup::kWarps), RouteAndGroup::kWarps * routing.scratch_bytes());
  const auto run = [&](const Product& product, const NarrowPlan& plan, int pairs_per_row) {
    const Groups groups{list, lists, most, tokens, pairs_per_row};
    if (!narrow) return multiply_wide(context, product, groups);
    launch(context, GroupedExperts{{}, product, plan, groups}, dim3(plan.tile_blocks, most), plan.shared_bytes);
  };
  run(products.up, up, routing.chosen);
  run(products.down, down, 1);
  if (!products.shared_down.in.empty()) multiply(context, {&products.shared_down, 1});
}

}  // namespace

void experts(Context& context, const Experts& experts, const Batch& batch, Rows in, Rows out) {
  if (experts.count > kMostExperts || experts.chosen > kMostChosen) {
    fail("the CUDA backend chooses up to {} of up to {} experts, found {} of {}", kMostChosen, kMostExperts,
         experts.chosen, experts.count);
  }
  const int pairs = in.count * experts.chosen;
  const int stride = round_up(experts.count + 1, 4);
  auto* logits = context.scratch<float>(static_cast<size_t>(in.count) * stride);
  const Routing routing{logits,         batch.rows,       context.scratch<float>(pairs),
                        in.count,       stride,           experts.count,
                        experts.chosen, experts.normalize};
  const Rows hidden = scratch_hidden(context, experts.routed, pairs);
  const Rows routed = context.scratch_rows(pairs, out.width);
  ExpertProducts products{{packed_of(*experts.routed.gate_up), in, Output::of(hidden, Output::Kind::kGated)},
                          {packed_of(*experts.routed.down), hidden, Output::of(routed)}};

  std::vector<Product> first = band_products(*experts.router, in, {Output::Kind::kFloat, logits, stride});
  Rows shared;
  if (experts.shared.gate_up) {
    const Rows shared_hidden = scratch_hidden(context, experts.shared, in.count);
    shared = context.scratch_rows(in.count, out.width);
    first.push_back({packed_of(*experts.shared.gate_up), in, Output::of(shared_hidden, Output::Kind::kGated)});
    products.shared_down = {packed_of(*experts.shared.down), shared_hidden, Output::of(shared)};
  }
  multiply(context, first);
  if (!run_few(context, routing, products)) run_grouped(context, routing, products);
  launch(context, CombineExperts{{}, routing, routed, shared, out},
         dim3(in.count, ceil_div(out.width / 8, CombineExperts::kThreads)));
}

}  // namespace lockstep::cuda
