// The product of 6 to 32 tokens with a matrix of few, long rows, such as a mixer's output projection. A cluster takes
// eight tiles, and each of its blocks one slice of them, so a block holds only an eighth of the input. Each block then
// adds the slices of one tile.
#include "backends/cuda/matmul/narrow.cuh"
#include "backends/cuda/primitives/cluster.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kSumBytes = 32 * 16;  // of a warp, for eight tokens
constexpr int kLeastTokens =
    6;  // a cluster starts and ends slowly, so up to here a block with all the input is quicker
constexpr int kMostEights = 4;

struct SplitPlan {
  int input_stride;
  int sums_offset;
  int ring_offset;
  int stages;  // of two units
};

// `Eights` of tokens. With one, the first units are unpacked before the wait.
template <int Eights>
struct SplitLinear : Kernel {
  static constexpr int kThreads = 32 * kMostSlices;
  static constexpr int kBlocksPerMultiprocessor = 2;
  static constexpr int kClusterBlocks = kMostSlices;
  static constexpr int kMaxSharedBytes = kHopperHalfBytes;
  static constexpr bool kHopperOnly = true;
  static constexpr bool kCanRun = kLaunchesClusters;
  static constexpr int kHeld = Eights == 1 ? kHeldUnits : 2;
  static constexpr int kInputOffset = 640;  // after the barriers: the rings', and the one for the sums
  static constexpr int kInputBytes = 2 * kUnitColumns;
  Product product;
  SplitPlan plan;

  __device__ __forceinline__ static void sum_unit(float (&sums)[Eights][4], const Fragments& fragments,
                                                  const SharedAddress (&input)[Eights], int unit) {
#pragma unroll
    for (int eight = 0; eight < Eights; ++eight) multiply_unit(sums[eight], fragments, input[eight], unit);
  }

  template <Format F>
  __device__ __forceinline__ void multiply(Turn turn) const {
    const Packed& weights = product.weights;
    const SharedAddress base = shared_base();
    const SharedAddress arrived = base + kNarrowOwnOffset;
    const int warp = uniform(warp_index());
    const auto slice = static_cast<int>(blockIdx.x % kClusterBlocks);
    const auto first_tile = static_cast<int>(blockIdx.x) - slice;
    const int tokens = product.in.count;
    const int eights = ceil_div(tokens, 8);
    WeightRing ring(base + plan.ring_offset + warp * plan.stages * 2 * unit_bytes(F), base + warp * 8 * kBarrierBytes,
                    plan.stages, 2 * unit_bytes(F), true);
    ring.start({weights.unit_at(0, min(first_tile + warp, weights.tiles - 1), slice * weights.slice_units), 1,
                weights.slice_units * unit_bytes(F), 0},
               plan.stages, true);
    if (thread_index() == 0) {
      init_bulk(arrived);
      expect_sent_bytes(arrived, kMostSlices * eights * kSumBytes);
    }

    // Chunk i of token t is in place i ^ (t % 8).
    SharedAddress input[Eights];
#pragma unroll
    for (int eight = 0; eight < Eights; ++eight) {
      const int token = min(8 * eight + thread_in_warp() % 8, tokens - 1);
      input[eight] = base + kInputOffset + token * plan.input_stride + (thread_in_warp() / 8 ^ token % 8) * 16;
      compute_now(input[eight]);
    }
    const int chunks = plan.input_stride / 16;
    const Bf16* columns = product.in.data + slice * weights.slice_units * kUnitColumns;
    const SharedAddress sums_at = base + plan.sums_offset + thread_in_warp() * 16;
    SharedAddress owner = in_block(warp, sums_at + slice * eights * kSumBytes);
    SharedAddress owner_barrier = in_block(warp, arrived);
    compute_now(owner);
    compute_now(owner_barrier);
    const auto sink = consecutive_rows<RowSink<Output::Kind::kBf16>>(product.out, weights, 8 * warp, tokens - 8 * warp);
    const UnitAddress offsets = UnitAddress::offsets<F>();
    sync_cluster();

    Fragments held[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; i += 2) {
      const UnitAddress unit = offsets.plus(ring.front());
      held[i] = unpack_unit<F>(unit);
      held[i + 1] = unpack_unit<F>(unit.plus(unit_bytes(F)));
#pragma unroll
      for (int j = 0; j < 32; ++j) compute_now(held[i + j / 16].at[j / 4 % 4][j % 4]);
      fence_bulk();
      ring.pop();
    }
    turn.wait();

#pragma unroll 1
    for (int index = thread_index(); index < tokens * chunks; index += kThreads) {
      const int token = small_quotient(index, chunks);
      const int chunk = index - token * chunks;
      copy_async(base + kInputOffset + token * plan.input_stride + (chunk ^ token % 8) * 16,
                 columns + (token * product.in.stride + 8 * chunk));
    }
    NarrowInput::wait();

    float sums[Eights][4] = {};
#pragma unroll
    for (int i = 0; i < kHeld; ++i) sum_unit(sums, held[i], input, i);
#pragma unroll 1
    for (int left = weights.slice_units - kHeld; left > 0; left -= 2) {
      const UnitAddress unit = offsets.plus(ring.front());
      sum_unit(sums, unpack_unit<F>(unit), input, kHeld);
      sum_unit(sums, unpack_unit<F>(unit.plus(unit_bytes(F))), input, kHeld + 1);
      ring.pop();
#pragma unroll
      for (SharedAddress& address : input) address += 2 * kInputBytes;
    }
#pragma unroll
    for (int eight = 0; eight < Eights; ++eight) {
      const float(&own)[4] = sums[eight];
      if (eight >= eights) break;
      send(owner + eight * kSumBytes, {bits_of(own[0]), bits_of(own[1]), bits_of(own[2]), bits_of(own[3])},
           owner_barrier);
    }

    if (warp >= eights) return;
    wait_for_bulk(arrived, 0);
    float4 total{};
#pragma unroll
    for (int other = 0; other < kMostSlices; ++other) {
      const uint4 bits = load_shared_quad(sums_at + (other * eights + warp) * kSumBytes);
      const float4 part = {__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z),
                           __uint_as_float(bits.w)};
      total = other == 0 ? part : plus(total, part);
    }
    sink(static_cast<int>(blockIdx.x), {{total.x, total.y, total.z, total.w}});
  }

  [[nodiscard]] Footprint footprint() const { return {.writes = {product.written()}}; }

  __device__ void run(Turn turn) const {
    if constexpr (!kHasClusters) return turn.wait();
    with_format<Twin::kNone>(product.weights.format, [&](auto format) { multiply<decltype(format)::value>(turn); });
  }
};

template <int Eights>
bool launch_split(Context& context, const Product& product) {
  using K = SplitLinear<Eights>;
  const Packed& weights = product.weights;
  SplitPlan plan{.input_stride = weights.slice_units * K::kInputBytes};
  plan.sums_offset = K::kInputOffset + product.in.count * plan.input_stride;
  plan.ring_offset = plan.sums_offset + kMostSlices * ceil_div(product.in.count, 8) * kSumBytes;
  const int stage_bytes = kMostSlices * 2 * unit_bytes(weights.format);
  plan.stages =
      std::min({8, (weights.slice_units - K::kHeld) / 2, (kHopperHalfBytes - plan.ring_offset) / stage_bytes});
  if (plan.stages < 2) return false;
  launch(context, K{{}, product, plan}, round_up(weights.tiles, K::kClusterBlocks),
         plan.ring_offset + plan.stages * stage_bytes);
  return true;
}

}  // namespace

bool multiply_split(Context& context, const Product& product) {
  const Packed& weights = product.weights;
  const int tokens = product.in.count;
  const bool suits = kLaunchesClusters && context.hopper() && product.out.kind == Output::Kind::kBf16 &&
                     !weights.has_group_scales() && (weights.scales == nullptr || weights.tiles_share_scales) &&
                     weights.slice_units % 2 == 0 &&
                     weights.columns == kMostSlices * weights.slice_units * kUnitColumns &&
                     weights.tiles <= 2 * context.multiprocessors();
  if (!suits || tokens < kLeastTokens || tokens > 8 * kMostEights) return false;
  if (tokens <= 8) return launch_split<1>(context, product);
  return tokens <= 16 ? launch_split<2>(context, product) : launch_split<kMostEights>(context, product);
}

}  // namespace lockstep::cuda
