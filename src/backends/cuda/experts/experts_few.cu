// The routed experts of up to eight rows, in two launches. Every block of the first routes the rows for itself, which
// is quicker than a launch for that.
#include <utility>

#include "backends/cuda/experts/deal.cuh"
#include "backends/cuda/experts/experts.h"
#include "backends/cuda/experts/route.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kMostPairs = kNarrowTokens * kMostChosen;

// Who chose what, in shared memory.
struct Choices {
  uint64_t pairs[kMostExperts];  // as in Touched, with a token for each row
  int32_t entries[kMostPairs];   // of each pair: its expert, plus its row times kMostExperts; or kNone

  __device__ void clear() {
    for (int i = thread_index(); i < static_cast<int>(sizeof(Choices) / 16); i += static_cast<int>(blockDim.x)) {
      const uint32_t fill = i < kMostExperts / 2 ? 0 : static_cast<uint32_t>(kNone);
      reinterpret_cast<uint4*>(this)[i] = {fill, fill, fill, fill};
    }
  }

  __device__ void note(int row, int pair, int expert) {
    reinterpret_cast<uint8_t*>(pairs + expert)[row] = static_cast<uint8_t>(pair + 1);
    entries[pair] = row * kMostExperts + expert;
  }

  [[nodiscard]] __device__ Touched of_pair(int pair) const {
    const int entry = pair == kNone ? kNone : entries[pair];
    const int expert = entry & (kMostExperts - 1);
    return {pairs[expert], entry == kNone ? kNone : expert};
  }
};

// The pairs that are the first to name their expert, a bit each. A whole warp finds them.
class FirstPairs {
 public:
  __device__ FirstPairs(const Choices& choices, int pairs) {
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      if (32 * word >= pairs) break;
      const int entry = choices.entries[32 * word + thread_in_warp()];
      const auto row = static_cast<unsigned>(entry) / kMostExperts % kNarrowTokens;
      const uint64_t earlier = choices.pairs[entry & (kMostExperts - 1)] & ((uint64_t{1} << 8 * row) - 1);
      words_[word] = __ballot_sync(kWholeWarp, entry != kNone && earlier == 0);
      count_ += __popc(words_[word]);
    }
  }

  [[nodiscard]] __device__ int count() const { return count_; }

  // kNone past the last.
  [[nodiscard]] __device__ int at(int index) const {
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      if (index < __popc(words_[word])) {
        const bool before = __popc(words_[word] << (31 - thread_in_warp())) <= index;
        return 32 * word + __popc(__ballot_sync(kWholeWarp, before));
      }
      index -= __popc(words_[word]);
    }
    return kNone;
  }

  __device__ void list(const Choices& choices, Touched* to) const {
    if (count_ == 0) to->count = 0;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      if ((words_[word] >> thread_in_warp() & 1) != 0) {
        Touched touched = choices.of_pair(32 * word + thread_in_warp());
        touched.count = count_;
        to[__popc(words_[word] & ((1U << thread_in_warp()) - 1))] = touched;
      }
      to += __popc(words_[word]);
    }
  }

 private:
  static constexpr int kWords = kMostPairs / 32;
  unsigned words_[kWords] = {};
  int count_ = 0;
};

// Each row is routed by one of the first warps. The block after `routed_blocks` only tells the later kernels what was
// chosen, and those after it run the shared expert's down projection.
template <Twin T>
struct FewExpertsUp : NarrowKernel<T> {
  Routing routing;
  Product product;
  NarrowPlan plan;
  int routed_blocks;
  Touched* list;
  NarrowJob shared;

  // The next kernel reads the list before its wait, so this block releases it only once the list is in memory.
  __device__ __forceinline__ void tell(const Choices& choices, int pairs, bool routes, int chosen) const {
    if (warp_index() == 0) {
      FirstPairs(choices, pairs).list(choices, list);
      __threadfence();
    }
    __syncthreads();
    release_next_kernel();
    if (!routes) return;
    const float weight = routing.weigh(routing.logits_of(warp_index()), chosen);
    if (chosen != kNone) routing.weights[warp_index() * routing.chosen + thread_in_warp()] = weight;
  }

  template <Format F>
  __device__ __forceinline__ void multiply(Turn turn, SharedAddress base, Choices& choices) const {
    NarrowProduct<F, T> narrow(base, product.weights, plan);
    const NarrowInput input(base, F, product.weights, plan);
    const int row = uniform(warp_index());
    const bool routes = row < routing.row_count && routing.live(row);
    const bool tells = static_cast<int>(blockIdx.x) == routed_blocks;
    const auto deal = [&](int touched) {
      const Deal own(touched, product.weights.tiles, routed_blocks, plan.teams, narrow.team());
      narrow.take_tiles(own.part, own.parts);
      return own.index;
    };
    int pair = routing.row_count == 1 ? deal(routing.chosen) : 0;
    // The warps that route are the last to copy.
    const int copier = static_cast<int>(blockDim.x) - 32 * (row + 1) + thread_in_warp();
    turn.wait(!tells);
    input.fetch(product.in.data + 8 * copier, product.in.stride, routing.row_count, copier,
                static_cast<int>(blockDim.x));
    int chosen = kNone;
    if (routes) {
      chosen = routing.choose(routing.logits_of(row), base + plan.ring_offset + row * kRoutingBytes);
      if (chosen != kNone) choices.note(row, row * routing.chosen + thread_in_warp(), chosen);
      fence_bulk();
    }
    NarrowInput::wait();

    const int pairs = routing.row_count * routing.chosen;
    if (tells) return tell(choices, pairs, routes, chosen);
    if (routing.row_count > 1) {
      const FirstPairs firsts(choices, pairs);
      pair = firsts.at(deal(firsts.count()));
    }
    Touched own = choices.of_pair(pair < kMostPairs ? pair : kNone);
    own.expert = uniform(own.expert);
    if (own.expert == kNone) return;
    narrow.start_expert(own.expert);
    narrow.run(own.template sink<T, Output::Kind::kGated>(product));
  }

  [[nodiscard]] Footprint footprint() const {
    return {.early_reads = {routing.rows},
            .writes = {product.written(routing.chosen), routing.weights, shared.product.written()}};
  }

  __device__ __forceinline__ void run(Turn turn) const {
    const int extra = static_cast<int>(blockIdx.x) - routed_blocks - 1;
    if (extra >= 0) return shared.template run<T, Output::Kind::kBf16>(turn, extra);
    const SharedAddress base = shared_base();
    Choices& choices = *reinterpret_cast<Choices*>(dynamic_shared() + kNarrowOwnOffset);
    choices.clear();
    __syncthreads();
    with_format<T>(product.weights.format,
                   [&](auto format) LOCKSTEP_INLINED { multiply<decltype(format)::value>(turn, base, choices); });
  }
};

}  // namespace

bool run_few_experts(Context& context, const Routing& routing, const ExpertProducts& products) {
  const int rows = routing.row_count;
  if (rows > kNarrowTokens) return false;
  // With more rows, two blocks a multiprocessor hide more latency; with fewer, the next kernel needs the room.
  const int blocks = (rows > 2 ? 2 : 1) * context.multiprocessors();
  const int most_touched = std::min(rows * routing.chosen, routing.count);
  const int shared_blocks = products.shared_down.in.empty() ? 0 : std::max(1, context.multiprocessors() / 11);
  NarrowJob shared{products.shared_down};
  const Packed& beside = (products.gate_shared ? products.down : products.up).weights;
  if (shared_blocks > 0 && suits_twin(beside.has_group_scales(), shared.product.weights)) {
    shared.plan = plan_narrow(context, shared.product.weights,
                              {.tokens = rows,
                               .blocks = shared_blocks,
                               .most_warps = beside.has_group_scales() ? kScaledWarps : kNarrowWarps});
  }
  const int up_blocks = std::max(blocks - shared.plan.blocks() - 1, most_touched);
  // An adapter's kernel works beside the first launch, in the shared expert's room, so that expert joins the second.
  // That leaves as much room again for the next such kernel.
  const NarrowJob late = products.gate_shared ? std::exchange(shared, {}) : NarrowJob{};
  const NarrowPlan up = plan_narrow(context, products.up.weights,
                                    {.tokens = rows,
                                     .own_bytes = sizeof(Choices),
                                     .block_tiles = ceil_div(most_touched * products.up.weights.tiles, up_blocks)});
  const DealtProduct down(context, products.down, most_touched, blocks - 2 * late.plan.blocks(), rows, 1);
  const int routing_end = up.ring_offset + rows * kRoutingBytes;
  if (up.token_groups != 1 || !down.fits() || routing_end > kPortableSharedBytes ||
      (shared_blocks > 0 && shared.plan.tokens + late.plan.tokens == 0)) {
    return false;
  }
  auto* list = context.scratch<Touched>(most_touched);
  with_twin(twin_for(products.up.weights, shared.product.weights), [&]<Twin T>() {
    launch(context, FewExpertsUp<T>{{}, routing, products.up, up, up_blocks, list, shared},
           up_blocks + 1 + shared.plan.blocks(), std::max({up.shared_bytes, routing_end, shared.plan.shared_bytes}),
           32 * std::max({up.warps, shared.plan.warps, rows}));
  });
  products.between();
  if (products.gate_shared) products.gate_shared(true);
  multiply_dealt(context, down, list, late);
  return true;
}

}  // namespace lockstep::cuda
