// The wide product. A block takes eight tiles, one a warp, and 16 to 128 tokens, and walks the units through a ring in
// shared memory. It either adds all slices itself or leaves one slice's sums for another kernel. The tensor cores limit
// it from about 64 tokens on, and unpacking or memory below that.
#pragma once

#include "backends/cuda/launch.cuh"
#include "backends/cuda/matmul/output.cuh"
#include "backends/cuda/matmul/warpgroup.cuh"
#include "backends/cuda/matmul/weight_ring.cuh"

namespace lockstep::cuda {

constexpr int kWideTiles = 8;
constexpr int kWideRows = kWideTiles * kTileRows;
// This many blocks of tokens run side by side on the same weights, so that both operands come from the L2 cache.
constexpr int kWideNeighbours = 8;

// The grid is (neighbours * blocks of tiles, blocks of tokens / neighbours, banks * slices that are left apart).
struct WideTask {
  Product product;
  Groups groups;  // no list: consecutive rows
  int neighbours = 1;
  int slices_apart = 1;  // 1 or all
  RowsView normed;       // for a mix
  int streams = 1;
  float inverse_streams = 1;
  bool read_once = false;
};

// What one block works on.
struct WideShare {
  int first_tile;
  int bank;
  int first_unit;
  int end_unit;
  int first;  // token, or entry of the pairs
  int count;
};

constexpr int kSumsStride = kWideRows + 4;

// Sums are laid out by token, and so that what one output needs lies `kWideRows / parts` apart.
__device__ inline int output_parts(const WideTask& task) {
  const Output::Kind kind = task.product.out.kind;
  return kind == Output::Kind::kGated ? 2 : kind == Output::Kind::kMix ? padded_streams(task.streams) : 1;
}

__device__ inline int place_of_row(const WideTask& task, int row) {
  if (task.product.out.kind == Output::Kind::kGated) return row / 8 % 2 * (kWideRows / 2) + row / 16 * 8 + row % 8;
  const int parts = output_parts(task);
  return row % parts * (kWideRows / parts) + row / parts;
}

__device__ inline Octet mix_octet(const WideTask& task, const float* sums, int part_stride, int row, int column) {
  Octet mixed{};
#pragma unroll 4
  for (int stream = 0; stream < task.streams; ++stream) {
    const Octet normed = Octet::load(task.normed.row(row) + stream * task.product.out.columns + column);
    const Octet own = Octet::load(sums + stream * part_stride);
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const uint32_t terms =
          pack_bf16(mix_product(own.at[i], normed.at[i]), mix_product(own.at[i + 1], normed.at[i + 1]));
      mixed.at[i] += low_float(terms);
      mixed.at[i + 1] += high_float(terms);
    }
  }
#pragma unroll
  for (float& value : mixed.at) value *= task.inverse_streams;
  return mixed;
}

__device__ inline void store_octet(const Output& out, int64_t row, int column, const Octet& values) {
  const int count = out.columns - column;
  if (out.kind == Output::Kind::kFloat || out.kind == Output::Kind::kPartial) {
    float* to = static_cast<float*>(out.data) + row * out.stride + column;
    if (out.kind == Output::Kind::kPartial) {
      reinterpret_cast<float4*>(to)[0] = {values.at[0], values.at[1], values.at[2], values.at[3]};
      reinterpret_cast<float4*>(to)[1] = {values.at[4], values.at[5], values.at[6], values.at[7]};
      return;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i < count) to[i] = values.at[i];
    }
    return;
  }
  Bf16* to = static_cast<Bf16*>(out.data) + row * out.stride + column;
  if (count >= 8 && reinterpret_cast<uintptr_t>(to) % 16 == 0) return values.store(to);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (i < count) to[i] = to_bf16(values.at[i]);
  }
}

// A thread writes eight columns of a token at a time. `rows` has each token's row of the output.
__device__ inline void write_wide_output(const WideTask& task, const WideShare& share, const float* sums,
                                         const int* rows) {
  const Output& out = task.product.out;
  const int width = kWideRows / output_parts(task);
  const int octets = width / 8;
  const int place = thread_index() % octets * 8;
  const int column = share.first_tile / kWideTiles * width + place;
  if (column >= out.columns) return;
#pragma unroll 1
  for (int token = thread_index() / octets; token < share.count; token += 32 * kWideTiles / octets) {
    const float* mine = sums + token * kSumsStride + place;
    Octet values =
        out.kind == Output::Kind::kMix ? mix_octet(task, mine, width, rows[token], column) : Octet::load(mine);
    if (out.kind == Output::Kind::kGated) {
      const Octet up = Octet::load(mine + width);
#pragma unroll
      for (int i = 0; i < 8; ++i) values.at[i] = gated(values.at[i], up.at[i]);
    }
    store_octet(out, int64_t{blockIdx.z} * task.product.in.count + rows[token], column, values);
  }
}

// While memory is busy the input is as slow to come as the weights, so the two rings look about as many units ahead.
constexpr int input_stages(Format format, int tokens) {
  if (format == Format::kMxfp8) return tokens == 128 ? 4 : tokens == 64 ? 6 : 8;
  return tokens == 128 ? 3 : tokens == 64 ? 4 : 6;
}

// `Sliced`: it can add slices, which takes a second set of sums.
template <Format F, int Tokens, bool Sliced>
struct Wide : Kernel {
  static constexpr int kThreads = 32 * kWideTiles;
  // Where registers allow, it unpacks a unit while the tensor cores work on the one before.
  static constexpr bool kOverlaps = Sliced && (Tokens == 128 || F != Format::kNvfp4);
  static constexpr int kBlocksPerMultiprocessor =
      (Tokens == 128 && Sliced) || !kHasWarpgroups ? 1 : 2;  // elsewhere one fills shared memory
  static constexpr int kInputBytes = Tokens * 2 * kUnitColumns;
  static constexpr int kStages = input_stages(F, Tokens);
  static constexpr int kStageUnits = 8 / row_words(F);  // of weights
  static constexpr int kWeightBytes = kStageUnits * unit_bytes(F);
  static constexpr int kWeightStages = (98 * 1024 - kStages * kInputBytes) / (kWideTiles * kWeightBytes);
  static constexpr int kRingBytes = kStages * kInputBytes + kWideTiles * kWeightStages * kWeightBytes;
  static constexpr int kRowsOffset = kRingBytes + kWideTiles * kWeightStages * kBarrierBytes;
  static constexpr int kMaxSharedBytes = kRowsOffset + Tokens * static_cast<int>(sizeof(int));
  static constexpr int kHopperSharedBytes = kHopperAloneBytes;
  static constexpr int kInputCopies = ceil_div(Tokens * 8, kThreads);  // a thread and unit
  static_assert(kWeightStages >= 2 && Tokens * kSumsStride * sizeof(float) <= kRingBytes);
  WideTask task;

  // Copies one unit of the input after another.
  struct Fetcher {
    const Bf16* inputs[kInputCopies];  // this thread's chunk of each of its tokens, in the next unit
    int tokens;                        // how many of those it has; other places keep what they held
    int columns;                       // left from that chunk on; past them the input is zeros
    SharedAddress to;                  // in the first stage

    __device__ void fetch(int stage) {
#pragma unroll
      for (int i = 0; i < kInputCopies; ++i) {
        if (i < tokens) copy_async(to + stage * kInputBytes + i * kThreads * 16, inputs[i], columns > 0);
        inputs[i] += kUnitColumns;
      }
      columns -= kUnitColumns;
    }
  };

  __device__ WideShare find_share() const {
    const Packed& weights = task.product.weights;
    const auto block = static_cast<int>(blockIdx.y * task.neighbours + blockIdx.x % task.neighbours);
    const auto slice = static_cast<int>(blockIdx.z % task.slices_apart);
    const int units = task.slices_apart > 1 ? weights.slice_units : weights.units;
    WideShare share{static_cast<int>(blockIdx.x / task.neighbours * kWideTiles),
                    static_cast<int>(blockIdx.z / task.slices_apart),
                    slice * units,
                    min(weights.units, (slice + 1) * units),
                    block * Tokens,
                    min(Tokens, task.product.in.count - block * Tokens)};
    if (task.groups.list == nullptr) return share;
    const Group group = block < task.groups.most ? task.groups.list[block] : Group{};
    share.bank = group.expert;
    share.first = group.first;
    share.count = group.count;
    return share;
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
    WeightRing ring(base + kStages * kInputBytes + warp * kWeightStages * kWeightBytes,
                    base + kRingBytes + warp * kWeightStages * kBarrierBytes, kWeightStages, kWeightBytes,
                    task.read_once);
    ring.start({weights.unit_at(uniform(share.bank), tile, share.first_unit), 1, units * unit_bytes(F), 0},
               kWeightStages);

    const int first_column = share.first_unit * kUnitColumns + thread_index() % 8 * 8;
    Fetcher fetcher{.tokens = ceil_div(share.count - thread_index() / 8, kThreads / 8),
                    .columns = weights.columns - first_column,
                    .to = base + (threadIdx.x ^ (threadIdx.x / 8 % 8)) * 16};
    compute_now(fetcher.to);
    const int primed = min(kStages - 1, units);
    int* rows = reinterpret_cast<int*>(dynamic_shared() + kRowsOffset);
#pragma unroll
    for (int i = 0; i < kInputCopies; ++i) {
      const int token = min((thread_index() + i * kThreads) / 8, share.count - 1);
      const int row = grouped ? task.groups.pairs[share.first + token] : share.first + token;
      if (i < fetcher.tokens && thread_index() % 8 == 0) rows[token] = row;
      fetcher.inputs[i] = task.product.in.row(grouped ? small_quotient(row, task.groups.pairs_per_row) : row) +
                          first_column + (grouped ? 0 : share.bank * weights.columns);
    }
    if (!grouped) turn.wait();
    for (int stage = 0; stage < kStages - 1; ++stage) {
      if (stage < primed) fetcher.fetch(stage);
      commit_copies();
    }

    int stage = 0;
    int place = 0;  // in the oldest stage of weights
    const UnitAddress offsets = UnitAddress::offsets<F>();
    SharedAddress unit = 0;
    int unfetched = units - primed;
    const auto sum_unit = [&](WideSums<Tokens>& sums) {
      wait_for_copies<kStages - 2>();
      publish_input();

      if (place == 0) unit = ring.front();
      if (!kOverlaps) await_unit<Tokens>(sums);
      Fragments fragments = unpack_unit<F>(offsets.plus(unit + place * unit_bytes(F)));
      if (kOverlaps) await_unit<Tokens>(sums);
      __syncthreads();
      start_unit<Tokens>(sums, fragments, base + stage * kInputBytes);
      place = (place + 1) % kStageUnits;
      if (place == 0) ring.pop();
      if (unfetched-- > 0) fetcher.fetch(stage == 0 ? kStages - 1 : stage - 1);
      commit_copies();
      stage = stage + 1 == kStages ? 0 : stage + 1;
    };
    // The assembler keeps two units' fragments in different registers only if they are different variables.
    const auto sum_units = [&](WideSums<Tokens>& sums, int first, int end) {
      int left = end - first;
#pragma unroll 1
      do {
        sum_unit(sums);
        if (kOverlaps && --left == 0) break;
        if (kOverlaps) sum_unit(sums);
      } while (--left > 0);
      await_unit<Tokens>(sums);
    };
    WideSums<Tokens> total{};
    if constexpr (Sliced) {
#pragma unroll 1
      for (int first = share.first_unit; first < share.end_unit; first += weights.slice_units) {
        WideSums<Tokens> sums{};
        sum_units(sums, first, min(first + weights.slice_units, share.end_unit));
#pragma unroll
        for (int i = 0; i < Tokens / 2; ++i) total.at[i / 4][i % 4] += sums.at[i / 4][i % 4];
      }
    } else {
      sum_units(total, share.first_unit, share.end_unit);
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
        to[(i / 2 * 8 + i % 2) * kSumsStride] = scaled(total.at[i / 2][2 * half + i % 2], scale);
      }
    }
    __syncthreads();
    write_wide_output(task, share, dynamic_shared<float>(), rows);
  }
};

}  // namespace lockstep::cuda
