// The short product for weights with group scales. A job has half the tokens, so that two blocks share a
// multiprocessor.
#include "backends/cuda/matmul/piped_kernel.cuh"
#include "backends/cuda/matmul/piped_output.cuh"
#include "backends/cuda/matmul/scaled_operands.cuh"

namespace lockstep::cuda::piped {
namespace {

template <Form How, int Tokens, Twin T>
class ShortScaledTile {
 public:
  static constexpr Format kFormat = Format::kScaled;
  static constexpr Form kForm = How;
  static constexpr bool kIsShort = true;
  static constexpr int kJobTiles = kWarps;
  static constexpr int kMost = Tokens;

  __device__ ShortScaledTile(const Task& task, SharedAddress base)
      : task_(task), base_(base), stage_(base + offsetof(Shared, stage_barriers)) {}

  __device__ __forceinline__ void run(Turn turn) {
    WideSums<kMost> sums{};
    with_layout<T>(task_.product.weights.layout, [&]<bool IsConstant>(const ScaledLayout& layout)
                                                     LOCKSTEP_INLINED { add_units<IsConstant>(sums, layout, turn); });
    const int count = uniform(job().count);
    if constexpr (How == Form::kMix) {
      mix_tile(task_, base_, stage_, sums, job(), count);
    } else {
      store_tile(task_.product.out, sums, job(), count);
    }
  }

 private:
  __device__ static const Job& job() { return dynamic_shared<Shared>()->jobs[0]; }

  // Unit -1 is a rehearsal, as in `NarrowProduct::run_after`.
  template <bool IsConstant>
  __device__ __forceinline__ void add_units(WideSums<kMost>& sums, const ScaledLayout& layout, Turn turn) {
    int units = 0;
    const unsigned thread = thread_anew();
    const int tile_offset = uniform(warp_index()) * task_.tile_bytes;
#pragma unroll 1
    for (int index = uniform(-1); index < units; ++index) {
      if (index >= 0) stage_.wait_until_filled();
      const SharedAddress stage = stage_start(task_, base_, stage_);
      const ScaledInput input{stage + kWarps * task_.tile_bytes, Tokens};
      if (layout.bias_terms == 0) publish_input();
      ScaledOperands unit;
      unit.load<IsConstant>(layout, stage + tile_offset, IsConstant && kHasWarpgroups ? thread : thread_anew());
      // Equal counts. The one that is not a constant leaves branches, which spare registers.
      const int count = IsConstant || kHasWarpgroups ? Tokens : task_.tokens;
      unit.add_to<(IsConstant && How != Form::kMix ? 64 : 48)>(sums, layout, input, count);
      if (index >= 0) {
        arrive_as_warp(stage_.emptied());
        stage_.advance(task_.stages);
      } else {
        sums = {};
        Cursor(base_ + offsetof(Shared, job_barriers)).wait_until_filled();
        units = uniform(job().units);
        compute_now(turn.stamp);  // or the wait's address is held through the loop
        turn.wait();
      }
    }
  }

  const Task& task_;
  SharedAddress base_;
  Cursor stage_;
};

template <Form How>
bool launch_tiles(Context& context, const Task& task, int jobs) {
  constexpr int kFewer = kShortScaledTokens / 2;
  const Packed& weights = task.product.weights;
  return with_scaled_twin(twin_for(weights), [&]<Twin T>() {
    const auto launch_jobs = task.tokens == kFewer ? launch_short_kernel<ShortScaledTile<How, kFewer, T>>
                                                   : launch_short_kernel<ShortScaledTile<How, kShortScaledTokens, T>>;
    return launch_jobs(context, task, ScaledInput::size_bytes(weights.layout, task.tokens), jobs);
  });
}

}  // namespace

bool launch_short_scaled(Context& context, Task task, int jobs) {
  task.tile_bytes = round_up(task.product.weights.unit_stride, kLineBytes);
  return (task.normed.empty() ? launch_tiles<Form::kWhole> : launch_tiles<Form::kMix>)(context, task, jobs);
}

}  // namespace lockstep::cuda::piped
