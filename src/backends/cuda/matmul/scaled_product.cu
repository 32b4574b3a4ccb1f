// As in the wide product, a block takes eight tiles, one a warp, and walks their units through rings in shared memory.
//
// Slices are added in order. Unpacking limits it for a few tokens, and reading the input from shared memory for many.
#include "backends/cuda/matmul/scaled_product.cuh"

#include "backends/cuda/matmul/scaled_unpack.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kFewTokens = 16;
constexpr int kManyTokens = 64;

// The input lies in shared memory as 256 bytes a token, with chunk i of token t in place i ^ (t % 8).
template <int Tokens>
struct ScaledProduct : Kernel {
  static constexpr int kThreads = 32 * kWideTiles;
  static constexpr int kMaxSharedBytes = kPortableSharedBytes;
  static constexpr int kTokenBytes = 2 * kScaledUnitColumns;
  static constexpr int kInputBytes = Tokens * kTokenBytes;
  static constexpr int kInputStages = Tokens == kFewTokens ? 4 : 3;
  static constexpr int kInputCopies = Tokens / 16;  // a thread and unit
  static constexpr int kMostWeightStages = 8;
  static constexpr int kBarriersOffset = kInputStages * kInputBytes;
  static constexpr int kRowsOffset = kBarriersOffset + kWideTiles * kMostWeightStages * kBarrierBytes;
  static constexpr int kRingOffset = round_up<int>(kRowsOffset + Tokens * sizeof(int), 128);
  static_assert(Tokens * kSumsStride * sizeof(float) <= kBarriersOffset);
  using Sums = float[Tokens / 8][4];
  WideTask task;
  int tokens;  // a block
  int weight_stages;

  // With groups, neighbours take the parts of one.
  __device__ WideShare find_share() const {
    const Packed& weights = task.product.weights;
    const auto neighbour = static_cast<int>(blockIdx.x % task.neighbours);
    const auto slice = static_cast<int>(blockIdx.z % task.slices_apart);
    const int units = task.slices_apart > 1 ? weights.slice_units : weights.units;
    WideShare share{};
    share.first_tile = static_cast<int>(blockIdx.x / task.neighbours * kWideTiles);
    share.first_unit = slice * units;
    share.end_unit = min(weights.units, (slice + 1) * units);
    if (task.groups.list == nullptr) {
      share.bank = static_cast<int>(blockIdx.z / task.slices_apart);
      share.first = (static_cast<int>(blockIdx.y) * task.neighbours + neighbour) * tokens;
      share.count = min(tokens, task.product.in.count - share.first);
    } else {
      const Group group = task.groups.list[blockIdx.y];
      share.bank = group.expert;
      share.first = group.first + neighbour * tokens;
      share.count = min(tokens, group.count - neighbour * tokens);
    }
    return share;
  }

  template <int Runs, bool Biased>
  __device__ __forceinline__ static void add_unit(Sums& sums, const ScaledUnit& weights, SharedAddress input,
                                                  int count) {
    const int token = thread_in_warp() % 8;
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const auto factors = weights.quarter<Runs, Biased>(index);
      const SharedAddress first = input + token * kTokenBytes + ((4 * index + thread_in_warp() / 8) ^ token) * 16;
      // Two sets of eight tokens at a time hide each other's latency.
#pragma unroll
      for (int eight = 0; eight < Tokens / 8; eight += 2) {
        if (8 * eight >= count) break;
        uint32_t values[2][4];
        load_matrices(values[0], first + 8 * eight * kTokenBytes);
        load_matrices(values[1], first + 8 * (eight + 1) * kTokenBytes);
        weights.add(sums[eight], index, factors, values[0]);
        weights.add(sums[eight + 1], index, factors, values[1]);
      }
    }
  }

  [[nodiscard]] Footprint footprint() const { return {.writes = {task.product.written(task.groups.pairs_per_row)}}; }

  __device__ void run(Turn turn) const {
    const Packed& weights = task.product.weights;
    const bool grouped = task.groups.list != nullptr;
    if (grouped) turn.wait();
    const WideShare share = find_share();
    if (share.count <= 0) return grouped ? void() : turn.wait();
    const int warp = uniform(warp_index());
    const int tile = min(share.first_tile + warp, weights.tiles - 1);
    const int units = share.end_unit - share.first_unit;
    const SharedAddress base = shared_base();
    SkewedWeightRing ring(base + kRingOffset + warp * weight_stages * skewed_slot_bytes(weights.unit_stride),
                          base + kBarriersOffset + warp * kMostWeightStages * kBarrierBytes, weight_stages,
                          weights.unit_stride, task.read_once);
    ring.start({weights.unit_at(uniform(share.bank), tile, share.first_unit), 1, units * weights.unit_stride, 0},
               weight_stages);

    const int chunk = thread_index() % 16;
    const int first_token = thread_index() / 16;
    int* rows = reinterpret_cast<int*>(dynamic_shared() + kRowsOffset);
    const Bf16* inputs[kInputCopies];
#pragma unroll
    for (int i = 0; i < kInputCopies; ++i) {
      const int token = min(first_token + 16 * i, share.count - 1);
      const int row = grouped ? task.groups.pairs[share.first + token] : share.first + token;
      if (chunk == 0) rows[first_token + 16 * i] = row;
      inputs[i] = task.product.in.row(grouped ? small_quotient(row, task.groups.pairs_per_row) : row) +
                  (grouped ? 0 : share.bank * weights.columns);
    }
    // Past the matrix's columns the input is zeros. The places of absent tokens keep what they held.
    const auto fetch = [&](int index) {
      const int column = (share.first_unit + index) * kScaledUnitColumns + 8 * chunk;
      const SharedAddress to =
          base + index % kInputStages * kInputBytes + first_token * kTokenBytes + (chunk ^ first_token % 8) * 16;
#pragma unroll
      for (int i = 0; i < kInputCopies; ++i) {
        if (index < units && first_token + 16 * i < share.count)
          copy_async(to + 16 * i * kTokenBytes, inputs[i] + column, column < weights.columns);
      }
      commit_copies();
    };
    if (!grouped) turn.wait();
    for (int index = 0; index < kInputStages - 1; ++index) fetch(index);

    Sums total = {};
#pragma unroll 1
    for (int first = 0; first < units; first += weights.slice_units) {
      Sums sums = {};
#pragma unroll 1
      for (int index = first; index < min(first + weights.slice_units, units); ++index) {
        const SharedAddress front = ring.front();
        const ScaledUnit unit(read_anew(weights.layout, front), front);
        wait_for_copies<kInputStages - 2>();
        fence_bulk();
        ring.pop();
        __syncthreads();
        fetch(index + kInputStages - 1);
        const SharedAddress input = base + index % kInputStages * kInputBytes;
        with_runs(weights.layout,
                  [&]<int Runs, bool Biased>() { add_unit<Runs, Biased>(sums, unit, input, share.count); });
      }
#pragma unroll
      for (int i = 0; i < Tokens / 2; ++i) total[i / 4][i % 4] += sums[i / 4][i % 4];
    }

    __syncthreads();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = 8 * half + thread_in_warp() / 4;
      const bool partial = task.product.out.kind == Output::Kind::kPartial;
      const float scale = partial ? 1 : weights.row_scale(share.bank, tile * kTileRows + row);
      float* to = dynamic_shared<float>() + thread_in_warp() % 4 * 2 * kSumsStride +
                  place_of_row(task, warp_index() * kTileRows + row);
#pragma unroll
      for (int i = 0; i < Tokens / 4; ++i) {
        to[(i / 2 * 8 + i % 2) * kSumsStride] = scaled(total[i / 2][2 * half + i % 2], scale);
      }
    }
    __syncthreads();
    write_wide_output(task, share, dynamic_shared<float>(), rows);
  }
};

template <int Tokens>
void launch_instance(Context& context, const WideTask& task, int tokens, dim3 grid) {
  using K = ScaledProduct<Tokens>;
  const Packed& weights = task.product.weights;
  const int stage_bytes = kWideTiles * skewed_slot_bytes(weights.unit_stride);
  const int stages = std::min({K::kMostWeightStages, (K::kMaxSharedBytes - K::kRingOffset) / stage_bytes,
                               task.slices_apart > 1 ? weights.slice_units : weights.units});
  launch(context, K{{}, task, tokens, stages}, grid, K::kRingOffset + stages * stage_bytes);
}

}  // namespace

void launch_scaled(Context& context, WideTask task, int tokens) {
  const Packed& weights = task.product.weights;
  const bool grouped = task.groups.list != nullptr;
  const int block_tokens = std::min(tokens, kManyTokens);
  const int token_blocks = ceil_div(grouped ? tokens : task.product.in.count, block_tokens);
  task.neighbours = grouped ? token_blocks : std::clamp(token_blocks, 1, kWideNeighbours);
  task.read_once = token_blocks == 1 && (!grouped || tokens <= kFewTokens);
  const dim3 grid(ceil_div(weights.tiles, kWideTiles) * task.neighbours,
                  grouped ? task.groups.most : ceil_div(token_blocks, task.neighbours),
                  (grouped ? 1 : weights.banks) * task.slices_apart);
  if (block_tokens <= kFewTokens) return launch_instance<kFewTokens>(context, task, block_tokens, grid);
  launch_instance<kManyTokens>(context, task, block_tokens, grid);
}

}  // namespace lockstep::cuda
