#include "backends/cuda/experts/grouping.cuh"

#include "backends/cuda/experts/deal.cuh"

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
  static constexpr int kWarps = 8;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kMaxSharedBytes = kWarps * kRoutingBytes;
  static constexpr int kEach = kMostExperts / kThreads;
  Routing routing;
  int32_t* counters;  // one an expert, then one for the blocks
  int32_t* pairs;     // [experts][rows]
  int32_t* experts;   // it may be null
  GroupList lists[2];

  [[nodiscard]] Footprint footprint() const {
    return {.writes = {routing.weights, counters, pairs, lists[0].groups, lists[0].touched, lists[1].groups,
                       lists[0].used}};
  }

  __device__ __forceinline__ void run(Turn turn) const {
    turn.wait(experts == nullptr);
    const auto row = static_cast<int>(blockIdx.x * kWarps + warp_index());
    int expert = kNone;
    if (row < routing.row_count && routing.live(row)) {
      expert = routing.choose(routing.logits_of(row), shared_base() + warp_index() * kRoutingBytes);
      const int place = expert != kNone ? atomicAdd(&counters[expert], 1) : 0;
      const float weight = routing.weigh(routing.logits_of(row), expert);
      if (expert != kNone) {
        pairs[expert * routing.row_count + place] = row * routing.chosen + thread_in_warp();
        routing.weights[row * routing.chosen + thread_in_warp()] = weight;
      }
    }
    if (experts != nullptr && row < routing.row_count && thread_in_warp() < routing.chosen)
      experts[row * routing.chosen + thread_in_warp()] = expert;
    __threadfence();
    __syncthreads();
    if (experts != nullptr) release_next_kernel();
    const bool last = thread_index() == 0 && atomicAdd(&counters[kMostExperts], 1) == static_cast<int>(gridDim.x) - 1;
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
      if (list.evens && tokens[i] > size) {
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
    } else {
      *list.used = total;
#pragma unroll 1
      for (int unused = total + thread_index(); unused < list.most; unused += kThreads) list.groups[unused] = {};
    }
  }
};

}  // namespace

const int32_t* route_and_group(Context& context, const Routing& routing, const GroupList& first,
                               const GroupList& second, int32_t* experts) {
  auto* pairs = context.scratch<int32_t>(static_cast<size_t>(routing.count) * routing.row_count);
  launch(context, RouteAndGroup{{}, routing, context.counters(), pairs, experts, {first, second}},
         ceil_div(routing.row_count, RouteAndGroup::kWarps));
  return pairs;
}

}  // namespace lockstep::cuda
