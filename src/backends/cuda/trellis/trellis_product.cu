// Products with EXL3's weights, in one launch. A block makes a run of 128 outputs, a tile a warp, or a gate's run and
// then its up's. It turns its tokens for itself, and rounds them to F16 as the format's own kernels do.
//
// The order of the sums: each slice rises through k in groups of 16 from zero, and the slices are added in order. With
// few blocks each takes one slice, and the one that ends last adds them. Decoding limits it.
#include "backends/cuda/launch.cuh"
#include "backends/cuda/matmul/output.cuh"
#include "backends/cuda/matmul/weight_ring.cuh"
#include "backends/cuda/trellis/trellis.h"
#include "backends/cuda/trellis/trellis_decode.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kFewTrellisTokens = 8;
constexpr int kManyTrellisTokens = 32;

template <int Tokens>
struct TrellisProduct : Kernel {
  static constexpr int kWarps = kTurnedValues / kTileRows;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kBlocksPerMultiprocessor = 2;
  // Turned inputs lie as 256 bytes for each run and token, with chunk i of token t in place i ^ (t % 8).
  static constexpr int kTurnedBytes = 2 * kTurnedValues;
  static constexpr int kHeldRuns = Tokens == kFewTrellisTokens ? 12 : 2;
  static constexpr int kSumsStride = kTurnedValues + 4;
  static constexpr int kMostStages = 8;
  static constexpr int kRingBytes = 5 * 1024;  // of a warp
  static constexpr int kSumsOffset = kHeldRuns * Tokens * kTurnedBytes;
  static constexpr int kBarriersOffset = kSumsOffset + 2 * Tokens * kSumsStride * sizeof(float);
  static constexpr int kRingOffset = round_up(kBarriersOffset + 2 * kWarps * kMostStages * kBarrierBytes, 128);
  static constexpr int kMaxSharedBytes = kRingOffset + kWarps * kRingBytes;
  Product product;
  Groups groups;
  float* partials;  // null unless slices are apart
  int32_t* counters;

  struct Share {
    const std::byte* bank;
    int first;
    int count;
  };

  // A part, and which of its runs this block makes.
  struct Place {
    TrellisSlot slot;
    int run;
  };

  [[nodiscard]] __device__ int input_runs() const { return ceil_div(product.weights.columns, kTurnedValues); }
  [[nodiscard]] __device__ int halves() const { return product.weights.trellis.is_gated ? 2 : 1; }
  __device__ static float* sums_of(int half, int token) {
    return reinterpret_cast<float*>(dynamic_shared() + kSumsOffset) + (half * Tokens + token) * kSumsStride;
  }
  [[nodiscard]] __device__ int row_of(const Share& share, int token) const {
    return groups.list != nullptr ? groups.pairs[share.first + token] : share.first + token;
  }
  [[nodiscard]] __device__ float* partial_of(int piece, int token) const {
    return partials + (((blockIdx.y * gridDim.x + blockIdx.x) * gridDim.z + piece) * Tokens + token) * kTurnedValues;
  }

  __device__ Place find_place(const Share& share, int half) const {
    const auto* slot = reinterpret_cast<const TrellisSlot*>(share.bank) + half;
    Place place{*slot, static_cast<int>(blockIdx.x)};
    while (place.run >= place.slot.runs()) place = {*++slot, place.run - place.slot.runs()};
    return place;
  }

  __device__ RunShare scales_of(const Share& share, const TrellisSlot& slot, int run) const {
    const auto* all = reinterpret_cast<const uint2*>(share.bank + slot.scales_offset(input_runs()));
    return RunShare::of_f16(all[run * 32 + thread_in_warp()]);
  }

  __device__ void turn_inputs(const Share& share, const TrellisSlot& slot, int first, int runs,
                              SharedAddress base) const {
#pragma unroll 1
    for (int index = warp_index(); index < runs * share.count; index += kWarps) {
      const int run = small_quotient(index, share.count);
      const int token = index - run * share.count;
      const int column = (first + run) * kTurnedValues + 4 * thread_in_warp();
      const int row = row_of(share, token);
      const Bf16* from = product.in.row(groups.list != nullptr ? small_quotient(row, groups.pairs_per_row) : row);
      const uint2 bits = column < product.weights.columns ? *reinterpret_cast<const uint2*>(from + column) : uint2{};
      RunShare values{{low_float(bits.x), high_float(bits.x), low_float(bits.y), high_float(bits.y)}};
      values.scale(scales_of(share, slot, first + run));
      values.turn();
      const int chunk = thread_in_warp() / 2 ^ token % 8;
      store_shared(base + (run * Tokens + token) * kTurnedBytes + chunk * 16 + thread_in_warp() % 2 * 8,
                   uint2{pack_f16(values.at[0], values.at[1]), pack_f16(values.at[2], values.at[3])});
    }
  }

  template <bool AddsBytes>
  __device__ __forceinline__ static void add_unit(float (&sums)[Tokens / 8][4], const TileDecoder& decoder,
                                                  SharedAddress unit, int tile_bytes, SharedAddress input, int count) {
    const int token = thread_in_warp() % 8;
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      uint32_t weights[2][4];
      decoder.decode<AddsBytes>(unit + 2 * quarter * tile_bytes, weights[0]);
      decoder.decode<AddsBytes>(unit + (2 * quarter + 1) * tile_bytes, weights[1]);
#pragma unroll
      for (int eight = 0; eight < Tokens / 8; ++eight) {
        if (eight > 0 && 8 * eight >= count) break;
        uint32_t values[4];
        load_matrices(values,
                      input + (8 * eight + token) * kTurnedBytes + ((4 * quarter + thread_in_warp() / 8) ^ token) * 16);
        multiply_add_halves(sums[eight], weights[0], values[0], values[1]);
        multiply_add_halves(sums[eight], weights[1], values[2], values[3]);
      }
    }
  }

  // Sums the runs of inputs from `first` to `end` into shared memory. `waits` is called once the weights are asked for.
  template <typename Waits>
  __device__ __forceinline__ void sum_half(const Share& share, int half, int first, int end, const Waits& waits) const {
    const auto [slot, run] = find_place(share, half);
    const SharedAddress base = shared_base();
    const int warp = uniform(warp_index());
    const int unit_bytes = slot.unit_bytes();
    const int stages = min(kMostStages, small_quotient(kRingBytes, unit_bytes));
    WeightRing ring(base + kRingOffset + warp * kRingBytes,
                    base + kBarriersOffset + (half * kWarps + warp) * kMostStages * kBarrierBytes, stages, unit_bytes,
                    gridDim.y == 1 || groups.list != nullptr);
    const std::byte* units =
        share.bank + slot.offset + (size_t{1} * (run * kWarps + warp) * input_runs() + first) * unit_bytes;
    ring.start({units, 1, (end - first) * unit_bytes, 0}, stages);
    const TileDecoder decoder(slot.form);
    waits();

    float total[Tokens / 8][4] = {};
    float sums[Tokens / 8][4] = {};
    int slice_end = min(first + product.weights.slice_units, end);
#pragma unroll 1
    for (int held = first; held < end; held += kHeldRuns) {
      __syncthreads();
      turn_inputs(share, slot, held, min(kHeldRuns, end - held), base);
      __syncthreads();
#pragma unroll 1
      for (int index = held; index < min(held + kHeldRuns, end); ++index) {
        const SharedAddress input = base + (index - held) * Tokens * kTurnedBytes;
        if (slot.form.codebook == Codebook::kMul1) {
          add_unit<true>(sums, decoder, ring.front(), unit_bytes / 8, input, share.count);
        } else {
          add_unit<false>(sums, decoder, ring.front(), unit_bytes / 8, input, share.count);
        }
        ring.pop();
        if (index + 1 < slice_end) continue;
        slice_end = min(slice_end + product.weights.slice_units, end);
#pragma unroll
        for (int i = 0; i < Tokens / 2; ++i) {
          total[i / 4][i % 4] += sums[i / 4][i % 4];
          sums[i / 4][i % 4] = 0;
        }
      }
    }
#pragma unroll
    for (int i = 0; i < Tokens / 2; ++i) {
      const int token = i / 4 * 8 + thread_in_warp() % 4 * 2 + i % 2;
      const int row = warp * kTileRows + thread_in_warp() / 4 + i / 2 % 2 * 8;
      float* to = partials != nullptr ? partial_of(static_cast<int>(blockIdx.z), token) : sums_of(half, token);
      if (token < share.count) to[row] = total[i / 4][i % 4];
    }
  }

  __device__ RunShare finished(const Share& share, const Place& place, int half, int token) const {
    float4 total{};
    if (partials == nullptr) total = reinterpret_cast<const float4*>(sums_of(half, token))[thread_in_warp()];
    const int slices = partials != nullptr ? product.weights.slices : 0;
#pragma unroll 4
    for (int slice = 0; slice < slices; ++slice)
      total = plus(
          total, __ldcg(reinterpret_cast<const float4*>(partial_of(half * slices + slice, token)) + thread_in_warp()));
    RunShare values{{total.x, total.y, total.z, total.w}};
    values.turn();
    values.scale(scales_of(share, place.slot, input_runs() + place.run));
    return values;
  }

  __device__ void write_output(const Share& share) const {
    const Place place = find_place(share, 0);
    const Output& out = product.out;
    const int first = place.run * kTurnedValues + 4 * thread_in_warp();
#pragma unroll 1
    for (int token = warp_index(); token < share.count; token += kWarps) {
      const int row = row_of(share, token);
      const RunShare sums = finished(share, place, 0, token);
      const RunShare ups = halves() == 2 ? finished(share, find_place(share, 1), 1, token) : RunShare{};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int column = first + i;
        if (column >= place.slot.rows) break;
        const int64_t at = int64_t{row} * out.stride + place.slot.first_row + column;
        if (halves() == 2) {
          store_sums(out, row, column / 8, column % 8, sums.at[i], ups.at[i]);
        } else if (out.kind == Output::Kind::kBf16) {
          static_cast<Bf16*>(out.data)[at] = to_bf16(sums.at[i]);
        } else {
          static_cast<float*>(out.data)[at] = sums.at[i];
        }
      }
    }
  }

  [[nodiscard]] Footprint footprint() const {
    return {.writes = {product.written(groups.pairs_per_row), partials, counters}};
  }

  __device__ void run(Turn turn) const {
    const Packed& weights = product.weights;
    const bool grouped = groups.list != nullptr;
    if (grouped) turn.wait();
    const int first = static_cast<int>(blockIdx.y) * Tokens;
    const Group group = grouped ? groups.list[blockIdx.y] : Group{0, first, min(Tokens, product.in.count - first)};
    if (group.count == 0) return;
    const Share share{weights.unit_at(group.expert, 0, 0), group.first, group.count};

    const bool is_apart = partials != nullptr;
    const int own_half = is_apart ? static_cast<int>(blockIdx.z) / weights.slices : 0;
    const int first_run = (static_cast<int>(blockIdx.z) - own_half * weights.slices) * weights.slice_units;
    const int end_run = is_apart ? min(first_run + weights.slice_units, input_runs()) : input_runs();
#pragma unroll 1
    for (int half = own_half; half < (is_apart ? own_half + 1 : halves()); ++half) {
      sum_half(share, half, first_run, end_run, [&] {
        if (!grouped && half == own_half) turn.wait();
      });
    }
    if (is_apart) __threadfence();
    __syncthreads();
    if (is_apart) {
      int32_t* counter = counters + blockIdx.y * gridDim.x + blockIdx.x;
      const bool is_last = thread_index() == 0 && atomicAdd(counter, 1) == static_cast<int>(gridDim.z) - 1;
      if (__syncthreads_or(is_last ? 1 : 0) == 0) return;
      if (is_last) *counter = 0;
      __threadfence();
    }
    write_output(share);
  }
};

template <int Tokens>
void launch_trellis(Context& context, const Product& product, const Groups& groups) {
  const Packed& weights = product.weights;
  const int token_blocks = groups.list != nullptr ? groups.most : ceil_div(product.in.count, Tokens);
  const int blocks = weights.trellis.runs * token_blocks;
  const int pieces = weights.slices * (weights.trellis.is_gated ? 2 : 1);
  const bool is_apart = pieces > 1 && blocks <= context.multiprocessors();
  float* partials = is_apart ? context.scratch<float>(size_t{kTurnedValues} * Tokens * blocks * pieces) : nullptr;
  launch(context, TrellisProduct<Tokens>{{}, product, groups, partials, context.counters()},
         dim3(weights.trellis.runs, token_blocks, is_apart ? pieces : 1));
}

}  // namespace

int trellis_group_tokens(double mean_tokens) { return mean_tokens <= 6 ? kFewTrellisTokens : kManyTrellisTokens; }

void multiply_trellis(Context& context, const Product& product, const Groups& groups) {
  const bool are_few = (groups.list != nullptr ? groups.tokens : product.in.count) <= kFewTrellisTokens;
  (are_few ? launch_trellis<kFewTrellisTokens> : launch_trellis<kManyTrellisTokens>)(context, product, groups);
}

}  // namespace lockstep::cuda
