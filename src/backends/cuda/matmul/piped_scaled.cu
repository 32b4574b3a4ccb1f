// The piped product's multiplying warps, for weights with group scales. A warp takes one tile, since its registers must
// also hold a run's own sums. Its instructions limit it: a run's scale takes half as many clocks as its products.
#include "backends/cuda/matmul/piped_kernel.cuh"
#include "backends/cuda/matmul/piped_output.cuh"
#include "backends/cuda/matmul/scaled_operands.cuh"

namespace lockstep::cuda::piped {
namespace {

LOCKSTEP_HOST_DEVICE constexpr int most_in_tile(bool trades_registers, bool warpgroups) {
  return warpgroups ? kMostTokens : trades_registers ? 128 : 96;
}

template <Form How>
class ScaledTile {
 public:
  static constexpr Format kFormat = Format::kScaled;
  static constexpr Form kForm = How;
  static constexpr bool kIsShort = false;
  static constexpr int kJobTiles = kWarps;
  static constexpr int kMost = most_in_tile(kTradesRegisters, kHasWarpgroups);

  __device__ ScaledTile(const Task& task, SharedAddress base)
      : task_(task), base_(base), stage_(base + offsetof(Shared, stage_barriers)) {}

  __device__ __forceinline__ void run() {
    const Packed& weights = task_.product.weights;
    for (Cursor cursor(base_ + offsetof(Shared, job_barriers));; cursor.advance(kJobs)) {
      cursor.wait_until_filled();
      const Job& job = dynamic_shared<Shared>()->jobs[cursor.index()];
      const int count = uniform(job.count);
      if (count == 0) return;
      const bool has_tiles = uniform(job.first_tile + warp_index() / 4 * 4) < weights.tiles;
      const int units = uniform(job.units);
      const int slice_units = How == Form::kMix || task_.slices_apart > 1 ? units : weights.slice_units;
      Sums sums{};
#pragma unroll 1
      for (int unit = 0, slice_end = slice_units; unit < units;) {
        stage_.wait_until_filled();
        if (has_tiles) add_unit(sums, count);
        arrive_as_warp(stage_.emptied());
        stage_.advance(task_.stages);
        if (++unit < min(slice_end, units) || units <= slice_units) continue;
        if (How != Form::kMix && has_tiles) end_slice(sums, count, unit == slice_units, unit == units);
        slice_end += slice_units;
      }
      if constexpr (How == Form::kMix) {
        mix_tile(task_, base_, stage_, sums, job, count);
      } else if (has_tiles) {
        store_tile(task_.product.out, sums, job, count);
      }
      arrive_as_warp(cursor.emptied());
    }
  }

 private:
  using Sums = WideSums<kMost>;
  static constexpr int kRoom = How == Form::kMix ? 96 : 128;  // see `add_to`

  __device__ __forceinline__ void add_unit(Sums& sums, int count) const {
    const ScaledLayout& layout = task_.product.weights.layout;
    const SharedAddress stage = stage_start(task_, base_, stage_);
    publish_input();
    ScaledOperands unit(layout, stage + tile_offset_);
    unit.add_to<kRoom>(sums, layout, {stage + kWarps * task_.tile_bytes, task_.tokens}, count);
  }

  // Each thread keeps its own total in global memory, which leaves registers for twice the tokens. After the last slice
  // it is in `sums`.
  __device__ __forceinline__ void end_slice(Sums& sums, int count, bool is_first, bool is_last) const {
    constexpr int kThreads = 32 * kWarps;
    constexpr int kAtOnce = kHasWarpgroups ? 12 : 4;  // eights
    float4* own = task_.totals + blockIdx.x * (task_.tokens / 8 * kThreads) + thread_index_anew();
#pragma unroll
    for (int first = 0; first < kMost / 8; first += kAtOnce) {
      if (8 * first >= count) break;
      float4 totals[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (!is_first && 8 * (first + i) < count) totals[i] = __ldcg(own + (first + i) * kThreads);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        float(&part)[4] = sums.at[first + i];
        const float4 total = plus(totals[i], {part[0], part[1], part[2], part[3]});
        if (!is_last && 8 * (first + i) < count) own[(first + i) * kThreads] = total;
        const float kept[] = {total.x, total.y, total.z, total.w};
#pragma unroll
        for (int j = 0; j < 4; ++j) part[j] = is_last ? kept[j] : 0;
      }
    }
  }

  const Task& task_;
  SharedAddress base_;
  Cursor stage_;
  int tile_offset_ = uniform(warp_index()) * task_.tile_bytes;
};

}  // namespace

int most_scaled_tokens(const Context& context) {
  return most_in_tile(context.trades_registers(), context.hopper() && kHopperHasWarpgroups);
}

void launch_scaled(Context& context, Task task, Form form, int jobs) {
  if (form == Form::kSliced)
    task.totals = context.scratch<float4>(size_t{4} * kWarps * task.tokens * context.multiprocessors());
  if (form == Form::kMix) return launch_kernel<ScaledTile<Form::kMix>>(context, task, jobs);
  launch_kernel<ScaledTile<Form::kWhole>>(context, task, jobs);
}

}  // namespace lockstep::cuda::piped
