// EXL3's product for up to 64 tokens a block. A block makes a run of 128 outputs, a tile a warp, or a gate's run and
// then its up's, and turns them back. Where blocks would be few, each only sums one slice. Decoding limits it.
#include "backends/cuda/matmul/warpgroup.cuh"
#include "backends/cuda/matmul/weight_ring.cuh"
#include "backends/cuda/trellis/trellis_decode.cuh"
#include "backends/cuda/trellis/turn.cuh"

namespace lockstep::cuda {
namespace {

struct ManyTokens : Kernel {
  static constexpr int kTokens = kManyTrellisTokens;
  static constexpr int kWarps = kTurnedValues / kTileRows;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kBlocksPerMultiprocessor = kHasWarpgroups ? 2 : 1;  // elsewhere one fills shared memory
  // Each of the input's two stages is as `start_steps` wants two units of 64 columns.
  static constexpr int kTurnedBytes = 2 * kTurnedValues;
  static constexpr int kStageBytes = kTokens * kTurnedBytes;
  static constexpr int kTokenThreads = kThreads / kTokens;  // that copy it
  // An up's sums take the place of those stages.
  static constexpr int kSumsStride = kTurnedValues + 4;
  static constexpr int kSumsBytes = kTokens * kSumsStride * sizeof(float);
  static constexpr int kSumsOffset = std::max(2 * kStageBytes, kSumsBytes);
  static constexpr int kMostStages = 8;
  static constexpr int kRingBytes = 3584;  // of a warp
  static constexpr int kBarriersOffset = kSumsOffset + kSumsBytes;
  static constexpr int kRingOffset = round_up(kBarriersOffset + 2 * kWarps * kMostStages * kBarrierBytes, 128);
  static constexpr int kMaxSharedBytes = kRingOffset + kWarps * kRingBytes;
  TrellisTask task;

  struct Share {
    const std::byte* bank;
    Group group;
    int slice;  // if they are apart
  };

  // It is read again at each use, which spares registers.
  [[nodiscard]] __device__ Share own_share() const {
    const Packed& weights = task.product.weights;
    const Group group = task.group_at(static_cast<int>(blockIdx.y), kTokens);
    return {task.bank_of(group.expert), group, static_cast<int>(blockIdx.z) % weights.slices};
  }

  __device__ static float* sums_of(int half, int token) {
    return reinterpret_cast<float*>(dynamic_shared() + (half == 0 ? kSumsOffset : 0)) + token * kSumsStride;
  }

  // `waits` is called once the weights are asked for.
  template <typename Waits>
  __device__ __forceinline__ void sum_half(int half, const Waits& waits) const {
    const Share share = own_share();
    const Packed& weights = task.product.weights;
    const int run = half * weights.trellis.runs + static_cast<int>(blockIdx.x);
    const TrellisPlace place(share.bank, run);
    const int first = uniform(share.slice * weights.slice_units);
    const int end = task.sums != nullptr ? min(first + weights.slice_units, task.input_runs()) : task.input_runs();
    const SharedAddress base = shared_base();
    const int warp = uniform(warp_index());
    const int count = uniform(share.group.count);
    const TrellisForm form = uniform_form(place.slot.form);
    const int unit_bytes = uniform(place.slot.unit_bytes());
    const int stages = uniform(min(kMostStages, small_quotient(kRingBytes, unit_bytes)));
    WeightRing ring(base + kRingOffset + warp * kRingBytes,
                    base + kBarriersOffset + (half * kWarps + warp) * kMostStages * kBarrierBytes, stages, unit_bytes,
                    gridDim.y == 1);
    const int64_t offset = share.bank - weights.data + place.slot.offset +
                           (int64_t{place.run * kWarps + warp} * task.input_runs() + first) * unit_bytes;
    ring.start({weights.data + uniform_offset(offset), 1, (end - first) * unit_bytes, 0}, stages);
    if (warp == 0) prefetch_to_l2(task.own_scales(share.bank, place.slot, task.input_runs() + place.run));
    const TileDecoder decoder(form);

    // The places of absent tokens keep what they held.
    const int token = thread_index() / kTokenThreads;
    const uint32_t from = task.first_turned(place.part, task.row_of(share.group, min(token, count - 1)));
    const auto stage_of = [&](int index) { return base + (index - first) % 2 * kStageBytes; };
    const auto fetch = [&](int index) {
      const unsigned chunk = threadIdx.x % kTokenThreads;
      const SharedAddress own = chunk_of_two_units(stage_of(index), token, chunk);
#pragma unroll
      for (int i = 0; i < 4 && token < count && index < end; ++i)
        copy_async((own ^ i % 2 * 64) + i / 2 * 1024, task.turned + (from + 16 * index + chunk) + 4 * i);
      commit_copies();
    };
    waits();
    fetch(first);

    WideSums<kTokens> total{};
    const auto add_units = [&]<bool AddsBytes, Reach R, int Tokens>() LOCKSTEP_INLINED {
#pragma unroll 1
      for (int index = first; index < end;) {
        WideSums<Tokens> sums{};
#pragma unroll 1
        for (const int slice_end = min(index + weights.slice_units, end); index < slice_end; ++index) {
          const SharedAddress unit = ring.front();
          uint32_t steps[8][4];
          decoder.decode<AddsBytes, R>(unit, steps);
          wait_for_copies<0>();
          publish_input();
          __syncthreads();
          start_steps<Tokens, 4, 2, true, true>(sums, steps, stage_of(index), 0);
          fetch(index + 1);
          decoder.decode<AddsBytes, R>(unit + unit_bytes / 2, steps + 4);
          start_steps<Tokens, 4, 2, true, true>(sums, steps, stage_of(index), 4);
          ring.pop();
          await_unit<Tokens>(sums);
        }
#pragma unroll
        for (int i = 0; i < Tokens / 2; ++i) total.at[i / 4][i % 4] += sums.at[i / 4][i % 4];
      }
    };
    TileDecoder::with_kind(form, [&]<bool AddsBytes, Reach R>() LOCKSTEP_INLINED {
      count <= kTokens / 2 ? add_units.template operator()<AddsBytes, R, kTokens / 2>()
                           : add_units.template operator()<AddsBytes, R, kTokens>();
    });
    __syncthreads();
    const auto thread = static_cast<int>(thread_anew());
    float* to = sums_of(half, thread % 4 * 2) + warp * kTileRows + thread / 4;
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i)
      to[(i / 4 * 8 + i % 2) * kSumsStride + i / 2 % 2 * 8] = total.at[i / 4][i % 4];
  }

  // Calls `take(row, sums_of_half)` for each of the warp's tokens.
  template <typename Take>
  __device__ __forceinline__ void each_row(const Group& group, const Take& take) const {
    const int own_row = task.row_of(group, min(warp_index() + thread_in_warp() * kWarps, group.count - 1));
#pragma unroll 1
    for (int token = warp_index(); token < group.count; token += kWarps) {
      take(__shfl_sync(kWholeWarp, own_row, token / kWarps),
           [&](int half) { return reinterpret_cast<const float4*>(sums_of(half, token))[thread_in_warp()]; });
    }
  }

  [[nodiscard]] Footprint footprint() const {
    return {.early_reads = {task.groups.list, task.groups.pairs, task.product.weights.bank_offsets},
            .writes = {task.product.written(task.groups.pairs_per_row), task.sums}};
  }

  __device__ __forceinline__ void run(Turn turn) const {
    const Packed& weights = task.product.weights;
    const bool is_apart = task.sums != nullptr;
    const int own_half = static_cast<int>(blockIdx.z) / weights.slices;
    if (uniform(own_share().group.count) == 0) return turn.skip();
#pragma unroll 1
    for (int half = own_half; half < (is_apart ? own_half + 1 : task.halves()); ++half) {
      sum_half(half, [&] {
        compute_now(turn.stamp);  // or the wait's address is held through the loop
        if (half == own_half) turn.wait();
      });
    }
    const Share share = own_share();
    __syncthreads();
    if (is_apart) {
      const int column = 32 * (own_half * weights.trellis.runs + static_cast<int>(blockIdx.x)) + thread_in_warp();
      return each_row(share.group, [&](int row, const auto& sums) {
        reinterpret_cast<float4*>(task.sums_of(share.slice, row))[column] = sums(own_half);
      });
    }
    const RunWriter writer(task, share.bank, static_cast<int>(blockIdx.x));
    each_row(share.group, [&](int row, const auto& sums) { writer.write(row, sums(0), sums(task.halves() - 1)); });
  }
};

}  // namespace

void multiply_many_tokens(Context& context, const TrellisTask& task) {
  launch(context, ManyTokens{{}, task},
         dim3(task.product.weights.trellis.runs, task.most_groups(ManyTokens::kTokens),
              task.sums != nullptr ? task.slices_apart * task.halves() : 1));
}

}  // namespace lockstep::cuda
