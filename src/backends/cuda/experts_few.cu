// The routed experts of up to eight rows, in two launches. Every block routes the rows for itself, which is quicker
// than a launch for that, and the blocks are then dealt out over the touched experts. The down projection does all
// that, and fetches its weights, before its wait.
#include "backends/cuda/experts.h"
#include "backends/cuda/narrow.cuh"
#include "backends/cuda/route.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kMostPairs = kNarrowTokens * kMostChosen;

// Who chose what, in shared memory.
struct Choices {
  uint64_t ranks[kMostExperts];  // byte r: one more than the expert's rank in row r, or 0
  int32_t entries[kMostPairs];   // of each pair: its expert, plus its row times kMostExperts; or kNone

  float weights[kMostPairs];

  __device__ void clear() {
    for (int i = thread_index(); i < static_cast<int>(sizeof(Choices) / 16); i += static_cast<int>(blockDim.x)) {
      const uint32_t fill = i < kMostExperts / 2 ? 0 : static_cast<uint32_t>(kNone);
      reinterpret_cast<uint4*>(this)[i] = {fill, fill, fill, fill};
    }
  }

  __device__ void note(int row, int pair, int expert) {
    reinterpret_cast<uint8_t*>(ranks + expert)[row] = static_cast<uint8_t>(thread_in_warp() + 1);
    entries[pair] = row * kMostExperts + expert;
  }

  // Which of the pairs from `first` on is the first to name its expert: a bit a thread.
  [[nodiscard]] __device__ unsigned firsts(int first) const {
    const int entry = entries[first + thread_in_warp()];
    const auto row = static_cast<unsigned>(entry) / kMostExperts % kNarrowTokens;
    const uint64_t earlier = ranks[entry & (kMostExperts - 1)] & ((uint64_t{1} << 8 * row) - 1);
    return __ballot_sync(kWholeWarp, entry != kNone && earlier == 0);
  }
};

// Each row is routed by one of the first warps. The blocks after `routed_blocks` run the shared expert's down
// projection.
template <bool Down>
struct FewExperts : NarrowKernel {
  using Sink = RowSink<Down ? Output::Kind::kBf16 : Output::Kind::kGated>;
  Routing routing;
  Product product;
  NarrowPlan plan;
  int routed_blocks;
  NarrowJob shared;

  // Gives the block its share of the tiles if `touched` experts share the blocks, and says which of them it serves.
  template <Format F>
  __device__ int deal(NarrowProduct<F>& narrow, int touched) const {
    const auto block = static_cast<int>(blockIdx.x);
    const int parts = uniform(small_quotient(routed_blocks, max(touched, 1)));
    const int index = uniform(small_quotient(block, parts));
    narrow.take_share(block - index * parts, parts);
    return index;
  }

  // An expert can have several pairs. Gives the first pair of the block's expert, or kNone.
  template <Format F>
  __device__ int deal_distinct(NarrowProduct<F>& narrow, const Choices& choices) const {
    const int words = ceil_div(routing.row_count * routing.chosen, 32);
    unsigned firsts[kMostPairs / 32] = {};
    int touched = 0;
#pragma unroll
    for (int word = 0; word < kMostPairs / 32; ++word) {
      if (word >= words) break;
      firsts[word] = choices.firsts(32 * word);
      touched += __popc(firsts[word]);
    }
    int index = deal(narrow, touched);
#pragma unroll
    for (int word = 0; word < kMostPairs / 32; ++word) {
      if (index < __popc(firsts[word])) {
        const bool before = __popc(firsts[word] << (31 - thread_in_warp())) <= index;
        return 32 * word + __popc(__ballot_sync(kWholeWarp, before));
      }
      index -= __popc(firsts[word]);
    }
    return kNone;
  }

  __device__ __forceinline__ void route(SharedAddress base, Choices& choices, int row) const {
    const float* logits = routing.logits_of(row);
    const int chosen = routing.choose(logits, base + plan.ring_offset + row * kRoutingBytes);
    if (chosen != kNone) choices.note(row, row * routing.chosen + thread_in_warp(), chosen);
    if (Down && blockIdx.x == 0) {
      const float weight = routing.weigh(logits, chosen);
      if (chosen != kNone) choices.weights[row * routing.chosen + thread_in_warp()] = weight;
    }
    fence_bulk();
  }

  template <Format F>
  __device__ __forceinline__ void multiply(Turn turn, SharedAddress base, Choices& choices, int row,
                                           bool routes) const {
    NarrowProduct<F> narrow(base, product.weights, plan);
    const NarrowInput input(base, product.weights, plan);
    int pair = routing.row_count == 1 ? deal(narrow, routing.chosen) : 0;
    if (!Down) {
      // The warps that route are the last to copy.
      const int copier = static_cast<int>(blockDim.x) - 32 * (row + 1) + thread_in_warp();
      turn.wait();
      input.fetch(product.in.data + 8 * copier, product.in.stride, routing.row_count, copier,
                  static_cast<int>(blockDim.x));
      if (routes) route(base, choices, row);
    }
    NarrowInput::wait();

    if (routing.row_count > 1) pair = deal_distinct(narrow, choices);
    const int entry = pair == kNone || pair >= kMostPairs ? kNone : uniform(choices.entries[pair]);
    if (entry == kNone) return Down ? turn.wait() : void();
    const int expert = entry & (kMostExperts - 1);
    narrow.start(expert, false);

    const auto pair_of = [&](int token) {
      const int rank = reinterpret_cast<const uint8_t*>(choices.ranks + expert)[token];
      return rank == 0 ? kNone : token * routing.chosen + rank - 1;
    };
    const int token = thread_in_warp() % 4 * 2;
    const Sink sink(product.out, product.weights, expert, pair_of(token), pair_of(token + 1));
    if (Down) {
      const int source = row < routing.row_count ? pair_of(row) : kNone;
      const Bf16* from = product.in.row(source);
      compute_now(from);
      turn.wait();
      if (source != kNone) input.fetch_by_warp(row, from);
      if (blockIdx.x == 0 && thread_index() < routing.row_count * routing.chosen) {
        routing.weights[thread_index()] = choices.weights[thread_index()];
      }
      NarrowInput::wait();
    }
    narrow.run(sink);
  }

  __device__ void run(Turn turn) const {
    if constexpr (!Down) {
      const int extra = static_cast<int>(blockIdx.x) - routed_blocks;
      if (extra >= 0) return shared.run<Output::Kind::kBf16>(turn, extra);
    }
    const SharedAddress base = shared_base();
    Choices& choices = *reinterpret_cast<Choices*>(dynamic_shared() + kNarrowOwnOffset);
    const int row = uniform(warp_index());
    const bool routes = row < routing.row_count && routing.live(row);
    choices.clear();
    __syncthreads();
    if (Down && routes) route(base, choices, row);
    with_format(product.weights.format,
                [&](auto format) { multiply<decltype(format)::value>(turn, base, choices, row, routes); });
  }
};

int shared_bytes_of(const NarrowPlan& plan, int rows) {
  return std::max(plan.shared_bytes, plan.ring_offset + rows * kRoutingBytes);
}

template <bool Down>
void launch_experts(Context& context, const FewExperts<Down>& kernel) {
  const int rows = kernel.routing.row_count;
  const int grid = kernel.routed_blocks + kernel.shared.plan.blocks();
  const int shared_bytes = std::max(shared_bytes_of(kernel.plan, rows), kernel.shared.plan.shared_bytes);
  const int threads = 32 * std::max({kernel.plan.warps, kernel.shared.plan.warps, rows});
  launch(context, kernel, grid, shared_bytes, threads);
}

}  // namespace

bool run_few_experts(Context& context, const Routing& routing, const ExpertProducts& products) {
  const int rows = routing.row_count;
  if (rows > kNarrowTokens) return false;
  // With more rows, two blocks a multiprocessor leave fewer idle; with fewer, the next kernel needs the room.
  const int most_touched = std::min(rows * routing.chosen, routing.count);
  const int waves = rows > 2 ? 2 : 1;
  const int shared_blocks = products.shared_down.in.empty() ? 0 : std::max(1, context.multiprocessors() / 11);
  const int blocks = std::max(waves * context.multiprocessors(), most_touched + shared_blocks);

  NarrowJob shared{products.shared_down};
  if (shared_blocks > 0) shared.plan = plan_narrow(context, shared.product.weights, {rows, shared_blocks});
  const int routed_blocks = std::max(blocks - shared.plan.blocks(), most_touched);
  const NarrowPlan up =
      plan_narrow(context, products.up.weights, {rows, routed_blocks / most_touched, sizeof(Choices)});
  const NarrowPlan down = plan_narrow(context, products.down.weights, {rows, blocks / most_touched, sizeof(Choices)});
  const bool fits = std::max(up.ring_offset, down.ring_offset) + rows * kRoutingBytes <= kPortableSharedBytes;
  if (up.token_groups != 1 || down.token_groups != 1 || !fits || (shared_blocks > 0 && shared.plan.tokens == 0)) {
    return false;
  }
  launch_experts<false>(context, {{}, routing, products.up, up, routed_blocks, shared});
  launch_experts<true>(context, {{}, routing, products.down, down, blocks});
  return true;
}

}  // namespace lockstep::cuda
