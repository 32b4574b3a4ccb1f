// Products with EXL3's weights, once the inputs are turned. A block makes a run of 128 outputs, a tile a warp, or a
// gate's run and then its up's, and turns them back.
//
// The order of the sums: each slice rises through k in groups of 16 from zero, and the slices are added in order. With
// few blocks each takes one slice, and the one that ends last adds them. Decoding limits it.
#include "backends/cuda/matmul/output.cuh"
#include "backends/cuda/matmul/weight_ring.cuh"
#include "backends/cuda/trellis/trellis.h"
#include "backends/cuda/trellis/trellis_decode.cuh"
#include "backends/cuda/trellis/turn.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kFewTrellisTokens = 8;
constexpr int kManyTrellisTokens = 64;

template <int Tokens>
struct TrellisProduct : Kernel {
  using Share = TrellisTask::Share;
  using Sums = float[Tokens / 8][4];
  static constexpr bool kAreFew = Tokens == kFewTrellisTokens;
  static constexpr int kWarps = kTurnedValues / kTileRows;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kBlocksPerMultiprocessor = kAreFew && kStartsEarly ? 3 : 2;
  // Each of the input's two stages has 256 bytes for each run and token, with chunk i of token t in place i ^ (t % 8).
  static constexpr int kTurnedBytes = 2 * kTurnedValues;
  static constexpr int kStageRuns = kAreFew ? 5 : 1;
  static constexpr int kStageBytes = kStageRuns * Tokens * kTurnedBytes;
  static constexpr int kTokenThreads = kThreads / Tokens;  // that copy it
  // An up's sums take the place of those stages.
  static constexpr int kSumsStride = kTurnedValues + 4;
  static constexpr int kSumsBytes = Tokens * kSumsStride * sizeof(float);
  static constexpr int kSumsOffset = std::max(2 * kStageBytes, kSumsBytes);
  static constexpr int kMostStages = 8;
  static constexpr int kRingBytes = kAreFew ? 2816 : 3584;  // of a warp; with few tokens, two blocks fit every GPU
  static constexpr int kBarriersOffset = kSumsOffset + kSumsBytes;
  static constexpr int kRingOffset = round_up(kBarriersOffset + 2 * kWarps * kMostStages * kBarrierBytes, 128);
  static constexpr int kMaxSharedBytes = kRingOffset + kWarps * kRingBytes;
  TrellisTask task;
  float* partials;  // null unless slices are apart
  int32_t* counters;

  // A part, and which of its runs this block makes.
  struct Place {
    TrellisSlot slot;
    int part;
    int run;
  };

  [[nodiscard]] __device__ int halves() const { return task.product.weights.trellis.is_gated ? 2 : 1; }
  __device__ static float* sums_of(int half, int token) {
    return reinterpret_cast<float*>(dynamic_shared() + (half == 0 ? kSumsOffset : 0)) + token * kSumsStride;
  }
  [[nodiscard]] __device__ float* partial_of(int piece, int token) const {
    return partials + (((blockIdx.y * gridDim.x + blockIdx.x) * gridDim.z + piece) * Tokens + token) * kTurnedValues;
  }

  __device__ Place find_place(const Share& share, int half) const {
    Place place{share.slot(half), half, static_cast<int>(blockIdx.x)};
    while (place.run >= place.slot.runs())
      place = {share.slot(place.part + 1), place.part + 1, place.run - place.slot.runs()};
    return place;
  }

  template <bool AddsBytes, bool IsNarrow>
  __device__ __forceinline__ static void add_unit(Sums& sums, const TileDecoder& decoder, SharedAddress unit,
                                                  int unit_bytes, SharedAddress input, int count) {
    const int token = thread_in_warp() % 8;
    const SharedAddress own = input + token * kTurnedBytes + (thread_in_warp() / 8 ^ token) * 16;
    constexpr int kTiles = kAreFew ? 4 : 2;  // at once; registers set this
#pragma unroll 1
    for (unsigned tile = 0; tile < 8; tile += kTiles) {
      uint32_t weights[kTiles][4];
      decoder.decode<AddsBytes, IsNarrow>(unit + tile / 4 * (unit_bytes / 2) + tile % 4 * 4, weights);
#pragma unroll
      for (int eight = 0; eight < Tokens / 8; ++eight) {
        if (eight % 4 == 0 && eight > 0 && 8 * eight >= count) break;
#pragma unroll
        for (int i = 0; i < kTiles; i += 2) {
          uint32_t values[4];
          load_matrices(values, (own ^ (tile + i) % 4 * 32) + tile / 4 * 128 + 8 * eight * kTurnedBytes);
          multiply_add_halves(sums[eight], weights[i], values[0], values[1]);
          multiply_add_halves(sums[eight], weights[i + 1], values[2], values[3]);
        }
      }
    }
  }

  // Sums the runs of inputs from `first` to `end` into shared memory. `waits` is called once the weights are asked for.
  template <typename Waits>
  __device__ __forceinline__ void sum_half(const Share& share, int half, int first, int end, const Waits& waits) const {
    const auto [slot, part, run] = find_place(share, half);
    const SharedAddress base = shared_base();
    const int warp = uniform(warp_index());
    const int count = share.count;
    const TrellisForm form{static_cast<uint8_t>(uniform(slot.form.half_bits)),
                           static_cast<Codebook>(uniform(static_cast<int>(slot.form.codebook)))};
    const int unit_bytes = uniform(slot.unit_bytes());
    const int stages = uniform(min(kMostStages, small_quotient(kRingBytes, unit_bytes)));
    WeightRing ring(base + kRingOffset + warp * kRingBytes,
                    base + kBarriersOffset + (half * kWarps + warp) * kMostStages * kBarrierBytes, stages, unit_bytes,
                    gridDim.y == 1 || (kAreFew && task.is_grouped()));
    const int64_t offset = share.bank - task.product.weights.data + slot.offset +
                           (int64_t{run * kWarps + warp} * task.input_runs() + first) * unit_bytes;
    ring.start({task.product.weights.data + uniform_offset(offset), 1, (end - first) * unit_bytes, 0}, stages);
    if (warp == 0) prefetch_to_l2(task.own_scales(share, slot, task.input_runs() + run));
    const TileDecoder decoder(form);
    const int kind = form.codebook != Codebook::kMul1 ? 0 : TileDecoder::is_narrow(form) ? 2 : 1;

    // The places of absent tokens keep what they held.
    const int token = thread_index() / kTokenThreads;
    const uint32_t from = 16 * task.first_run(part, task.row_of(share, min(token, count - 1)));
    const auto stage_of = [&](int held) { return base + (held - first) / kStageRuns % 2 * kStageBytes; };
    const auto fetch = [&](int held) {
#pragma unroll
      for (int i = 0; i < ceil_div(16 * kStageRuns, kTokenThreads); ++i) {
        const unsigned chunk = threadIdx.x % kTokenThreads + i * kTokenThreads;
        if (token >= count || static_cast<int>(chunk / 16) >= min(kStageRuns, end - held)) break;
        copy_async(stage_of(held) + (chunk / 16 * Tokens + token) * kTurnedBytes + (chunk % 16 ^ token % 8) * 16,
                   reinterpret_cast<const uint4*>(task.turned) + (from + 16 * held + chunk));
      }
      commit_copies();
    };
    waits();
    fetch(first);

    Sums total = {};
    Sums sums = {};
    int slice_end = min(first + task.product.weights.slice_units, end);
#pragma unroll 1
    for (int held = first; held < end; held += kStageRuns) {
      wait_for_copies<0>();
      __syncthreads();
      fetch(held + kStageRuns);
#pragma unroll 1
      for (int index = held; index < min(held + kStageRuns, end); ++index) {
        const SharedAddress input = stage_of(held) + (index - held) * Tokens * kTurnedBytes;
        const SharedAddress unit = ring.front();
        if (kind == 2) {
          add_unit<true, true>(sums, decoder, unit, unit_bytes, input, count);
        } else if (kind == 1) {
          add_unit<true, false>(sums, decoder, unit, unit_bytes, input, count);
        } else {
          add_unit<false, false>(sums, decoder, unit, unit_bytes, input, count);
        }
        ring.pop();
        if (index + 1 < slice_end) continue;
        slice_end = min(slice_end + task.product.weights.slice_units, end);
#pragma unroll
        for (int i = 0; i < Tokens / 2; ++i) {
          total[i / 4][i % 4] += sums[i / 4][i % 4];
          sums[i / 4][i % 4] = 0;
        }
      }
    }
    __syncthreads();
    const int own_token = thread_in_warp() % 4 * 2;
    const int stride = partials != nullptr ? kTurnedValues : kSumsStride;
    float* to = partials != nullptr ? partial_of(static_cast<int>(blockIdx.z), own_token) : sums_of(half, own_token);
    to += warp * kTileRows + thread_in_warp() / 4;
#pragma unroll
    for (int i = 0; i < Tokens / 2; ++i) {
      const int more = i / 4 * 8 + i % 2;
      if (own_token + more < count) to[more * stride + i / 2 % 2 * 8] = total[i / 4][i % 4];
    }
  }

  __device__ RunShare finished(const RunShare& scales, int half, int token) const {
    float4 total{};
    if (partials == nullptr) total = reinterpret_cast<const float4*>(sums_of(half, token))[thread_in_warp()];
    const int slices = partials != nullptr ? task.product.weights.slices : 0;
#pragma unroll 4
    for (int slice = 0; slice < slices; ++slice)
      total = plus(
          total, __ldcg(reinterpret_cast<const float4*>(partial_of(half * slices + slice, token)) + thread_in_warp()));
    RunShare values{{total.x, total.y, total.z, total.w}};
    values.turn();
    values.scale(scales);
    return values;
  }

  __device__ void write_output(const Share& share) const {
    if (warp_index() >= share.count) return;
    const Place place = find_place(share, 0);
    const Output& out = task.product.out;
    const int first = place.run * kTurnedValues + 4 * thread_in_warp();
    const int own_run = task.input_runs() + place.run;
    const RunShare scales[] = {task.scales_of(share, place.slot, own_run),
                               halves() == 2 ? task.scales_of(share, share.slot(1), own_run) : RunShare{}};
    const int own_row = task.row_of(share, min(warp_index() + thread_in_warp() * kWarps, share.count - 1));
#pragma unroll 1
    for (int token = warp_index(); token < share.count; token += kWarps) {
      const int64_t at = int64_t{__shfl_sync(kWholeWarp, own_row, token / kWarps)} * out.stride + first +
                         (halves() == 2 ? 0 : place.slot.first_row);
      RunShare sums = finished(scales[0], 0, token);
      if (halves() == 2) {
        const RunShare ups = finished(scales[1], 1, token);
        if (out.kind != Output::Kind::kGated) {
          write_ungated(at + first / 8 * 8, place.slot.rows - first, sums, ups);
          continue;
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) sums.at[i] = gated(sums.at[i], ups.at[i]);
      }
      write(at, place.slot.rows - first, sums);
    }
  }

  // Eight gates, and then their ups.
  __device__ void write_ungated(int64_t at, int columns, const RunShare& gates, const RunShare& ups) const {
    write(at, columns, gates);
    write(at + 8, columns, ups);
  }

  __device__ void write(int64_t at, int columns, const RunShare& values) const {
    const Output& out = task.product.out;
    const bool are_floats = out.kind == Output::Kind::kFloat;
    Bf16* to = static_cast<Bf16*>(out.data) + at;
    if (!are_floats && columns >= 4 && reinterpret_cast<uintptr_t>(to) % 8 == 0) {
      *reinterpret_cast<uint2*>(to) = {pack_bf16(values.at[0], values.at[1]), pack_bf16(values.at[2], values.at[3])};
      return;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < columns && are_floats) static_cast<float*>(out.data)[at + i] = values.at[i];
      if (i < columns && !are_floats) to[i] = to_bf16(values.at[i]);
    }
  }

  [[nodiscard]] Footprint footprint() const {
    return {.early_reads = {task.groups.list, task.groups.pairs, task.product.weights.bank_offsets},
            .writes = {task.product.written(task.groups.pairs_per_row), partials, counters}};
  }

  __device__ __forceinline__ void run(Turn turn) const {
    const Packed& weights = task.product.weights;
    Share share = task.share_of(static_cast<int>(blockIdx.y));
    share = {weights.data + uniform_offset(share.bank - weights.data), uniform(share.first), uniform(share.count)};
    if (share.count == 0) return turn.skip();

    const bool is_apart = partials != nullptr;
    const int own_half = is_apart ? static_cast<int>(blockIdx.z) / weights.slices : 0;
    const int first_run = (static_cast<int>(blockIdx.z) - own_half * weights.slices) * weights.slice_units;
    const int end_run = is_apart ? min(first_run + weights.slice_units, task.input_runs()) : task.input_runs();
#pragma unroll 1
    for (int half = own_half; half < (is_apart ? own_half + 1 : halves()); ++half) {
      sum_half(share, half, first_run, end_run, [&] {
        if (half == own_half) turn.wait();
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
  TrellisTask task{product, groups, Tokens};
  task.turned = context.scratch<uint2>(size_t{32} * weights.trellis.parts * task.rows() * task.input_runs());
  turn_inputs(context, task);
  const int blocks = weights.trellis.runs * task.blocks();
  const int pieces = weights.slices * (weights.trellis.is_gated ? 2 : 1);
  const bool is_apart = pieces > 1 && blocks <= (Tokens == kFewTrellisTokens ? 4 : 1) * context.multiprocessors();
  float* partials = is_apart ? context.scratch<float>(size_t{kTurnedValues} * Tokens * blocks * pieces) : nullptr;
  launch(context, TrellisProduct<Tokens>{{}, task, partials, context.counters()},
         dim3(weights.trellis.runs, task.blocks(), is_apart ? pieces : 1));
}

}  // namespace

int trellis_group_tokens(double mean_tokens) { return mean_tokens <= 6 ? kFewTrellisTokens : kManyTrellisTokens; }

void multiply_trellis(Context& context, const Product& product, const Groups& groups) {
  const bool are_few = (groups.list != nullptr ? groups.tokens : product.in.count) <= kFewTrellisTokens;
  (are_few ? launch_trellis<kFewTrellisTokens> : launch_trellis<kManyTrellisTokens>)(context, product, groups);
}

}  // namespace lockstep::cuda
