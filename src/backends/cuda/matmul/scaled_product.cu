// The wide product for weights with group scales. A block takes eight tiles, one a warp, and up to 64 tokens, and walks
// their units through rings in shared memory. Its instructions limit it.
#include "backends/cuda/matmul/scaled_product.cuh"

#include "backends/cuda/matmul/input_sums.h"
#include "backends/cuda/matmul/scaled_operands.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kMostScaledTokens = 64;

// Shared memory holds the stages of the input, the total of the slices so far, the warps' rings, their barriers and the
// tokens' rows.
struct ScaledRoom {
  static constexpr int kMostWeightStages = 8;
  static constexpr int kTailBytes = kWideTiles * kMostWeightStages * kBarrierBytes + kMostScaledTokens * sizeof(int);
  int tokens = 0;
  int input_stages = 0;  // 2 or 4
  int stage_bytes = 0;
  int total_offset = 0;
  int ring_offset = 0;
  int weight_stages = 0;
  int tail_offset = 0;
};

struct ScaledProduct : Kernel {
  static constexpr int kThreads = 32 * kWideTiles;
  static constexpr int kBlocksPerMultiprocessor = kHasWarpgroups ? 2 : 1;  // elsewhere one fills shared memory
  static constexpr int kMaxSharedBytes = kPortableSharedBytes;
  static constexpr int kHopperSharedBytes = kHopperAloneBytes;
  using Sums = WideSums<kMostScaledTokens>;
  WideTask task;
  InputSumsView input_sums;
  ScaledRoom room;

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
      share.first = (static_cast<int>(blockIdx.y) * task.neighbours + neighbour) * room.tokens;
      share.count = min(room.tokens, task.product.in.count - share.first);
    } else {
      const Group group = task.groups.list[blockIdx.y];
      share.bank = group.expert;
      share.first = group.first + neighbour * room.tokens;
      share.count = min(room.tokens, group.count - neighbour * room.tokens);
    }
    return share;
  }

  // Each thread keeps its own total. After the last slice it is in `sums`.
  __device__ __forceinline__ void end_slice(Sums& sums, SharedAddress base, bool is_first, bool is_last) const {
#pragma unroll
    for (int eight = 0; eight < kMostScaledTokens / 8; ++eight) {
      if (8 * eight >= room.tokens) break;
      float(&own)[4] = sums.at[eight];
      const SharedAddress at = base + room.total_offset + (eight * kThreads + thread_index()) * 16;
      if (!is_first) {
        const uint4 total = load_shared_quad(at);
        const uint32_t words[] = {total.x, total.y, total.z, total.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) own[i] += __uint_as_float(words[i]);
      }
      if (is_last) continue;
      store_shared(at, uint4{bits_of(own[0]), bits_of(own[1]), bits_of(own[2]), bits_of(own[3])});
#pragma unroll
      for (float& sum : own) sum = 0;
    }
  }

  [[nodiscard]] Footprint footprint() const { return {.writes = {task.product.written(task.groups.pairs_per_row)}}; }

  __device__ __forceinline__ void run(Turn turn) const {
    const Packed& weights = task.product.weights;
    const bool grouped = task.groups.list != nullptr;
    if (grouped) turn.wait();
    const WideShare share = find_share();
    const int count = uniform(share.count);
    if (count <= 0) return grouped ? void() : turn.wait();
    const int warp = uniform(warp_index());
    const int tile = min(share.first_tile + warp, weights.tiles - 1);
    const int units = share.end_unit - share.first_unit;
    const SharedAddress base = shared_base();
    WeightRing ring(base + room.ring_offset + warp * room.weight_stages * weights.unit_stride,
                    base + room.tail_offset + warp * ScaledRoom::kMostWeightStages * kBarrierBytes, room.weight_stages,
                    weights.unit_stride, task.read_once);
    ring.start({weights.unit_at(uniform(share.bank), tile, share.first_unit), 1, units * weights.unit_stride, 0},
               room.weight_stages);

    // Four threads copy a token, four chunks each. One of them copies each part of its sums too.
    const int token = thread_index() / 4;
    const int entry = share.first + min(token, count - 1);
    const int row = grouped ? task.groups.pairs[entry] : entry;
    int* rows =
        reinterpret_cast<int*>(dynamic_shared() + room.tail_offset + ScaledRoom::kTailBytes) - kMostScaledTokens;
    rows[token] = row;
    const int source = grouped ? small_quotient(row, task.groups.pairs_per_row) : row;
    const int bank = grouped ? 0 : share.bank;
    const int chunk = thread_index() % 4;
    const int first_column = share.first_unit * kScaledUnitColumns + 8 * chunk;
    const Bf16* from = task.product.in.row(source) + bank * weights.columns + first_column;
    int columns = weights.columns - first_column;
    int sums_at = chunk < weights.layout.biased_parts()
                      ? input_sums.place(chunk, source, bank * weights.units + share.first_unit)
                      : kNone;
    const auto stage_of = [&](int index) { return base + (index & (room.input_stages - 1)) * room.stage_bytes; };
    // Past the matrix's columns the input is zeros. The places of absent tokens keep what they held.
    const auto fetch = [&](int index) LOCKSTEP_INLINED {
      if (index < units && token < count) {
        const ScaledInput stage{stage_of(index), room.tokens};
        const SharedAddress own = chunk_of_two_units(stage.start, token, chunk);
#pragma unroll
        for (int i = 0; i < 4; ++i) copy_async((own ^ i % 2 * 64) + i / 2 * 1024, from + 32 * i, 32 * i < columns);
        if (sums_at != kNone) copy_async(stage.sums(chunk) + token * 16, input_sums.data + sums_at++);
        from += kScaledUnitColumns;
        columns -= kScaledUnitColumns;
      }
      commit_copies();
    };
    if (!grouped) turn.wait();
#pragma unroll 1
    for (int index = 0; index < room.input_stages - 1; ++index) fetch(index);

    Sums sums{};
    int slice_end = min(weights.slice_units, units);
#pragma unroll 1
    for (int index = 0; index < units;) {
      ScaledOperands unit(weights.layout, ring.front());
      room.input_stages == 2 ? wait_for_copies<0>() : wait_for_copies<2>();
      fence_bulk();
      ring.pop();
      __syncthreads();
      fetch(index + room.input_stages - 1);
      unit.add_to<kMostScaledTokens>(sums, weights.layout, {stage_of(index), room.tokens}, count);
      if (++index < slice_end || units <= weights.slice_units) continue;
      end_slice(sums, base, index == weights.slice_units, index == units);
      slice_end = min(slice_end + weights.slice_units, units);
    }

    __syncthreads();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own_row = 8 * half + thread_in_warp() / 4;
      const bool partial = task.product.out.kind == Output::Kind::kPartial;
      const float scale = partial ? 1 : weights.row_scale(share.bank, tile * kTileRows + own_row);
      float* to = dynamic_shared<float>() + thread_in_warp() % 4 * 2 * kSumsStride +
                  place_of_row(task, warp_index() * kTileRows + own_row);
#pragma unroll
      for (int i = 0; i < kMostScaledTokens / 4; ++i) {
        if (i / 4 * 16 >= count) break;
        to[(i / 2 * 8 + i % 2) * kSumsStride] = scaled(sums.at[i / 2][2 * half + i % 2], scale);
      }
    }
    __syncthreads();
    write_wide_output(task, share, dynamic_shared<float>(), rows);
  }
};

ScaledRoom plan_room(const Context& context, const WideTask& task, int tokens) {
  const Packed& weights = task.product.weights;
  ScaledRoom room{tokens, tokens > 32 ? 2 : 4, ScaledInput::size_bytes(weights.layout, tokens)};
  room.total_offset = room.input_stages * room.stage_bytes;
  room.ring_offset = room.total_offset + (weights.slices > task.slices_apart ? tokens * kWideRows * 4 : 0);
  const int budget = (context.hopper() ? kHopperHalfBytes : kPortableSharedBytes) - ScaledRoom::kTailBytes;
  const int stage_bytes = kWideTiles * weights.unit_stride;
  room.weight_stages = std::min({ScaledRoom::kMostWeightStages, (budget - room.ring_offset) / stage_bytes,
                                 task.slices_apart > 1 ? weights.slice_units : weights.units});
  if (room.weight_stages < 1) return plan_room(context, task, tokens - 16);
  room.tail_offset = std::max(room.ring_offset + room.weight_stages * stage_bytes, tokens * kSumsStride * 4);
  return room;
}

}  // namespace

void launch_scaled(Context& context, WideTask task, int tokens) {
  const Packed& weights = task.product.weights;
  const bool grouped = task.groups.list != nullptr;
  const ScaledRoom room = plan_room(context, task, std::min(tokens, kMostScaledTokens));
  const int token_blocks = ceil_div(grouped ? tokens : task.product.in.count, room.tokens);
  task.neighbours = grouped ? token_blocks : std::clamp(token_blocks, 1, kWideNeighbours);
  task.read_once = token_blocks == 1 && (!grouped || tokens <= 16);
  const dim3 grid(ceil_div(weights.tiles, kWideTiles) * task.neighbours,
                  grouped ? task.groups.most : ceil_div(token_blocks, task.neighbours),
                  (grouped ? 1 : weights.banks) * task.slices_apart);
  const bool alone = context.hopper() && static_cast<int>(grid.x * grid.y * grid.z) <= context.multiprocessors();
  launch(context, ScaledProduct{{}, task, sum_inputs(context, task.product, grouped), room}, grid,
         alone ? kHopperAloneBytes : room.tail_offset + ScaledRoom::kTailBytes);
}

}  // namespace lockstep::cuda
