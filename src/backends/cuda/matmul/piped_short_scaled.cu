// The short product for weights with group scales. A job has half the tokens, so that two blocks share a
// multiprocessor.
#include "backends/cuda/matmul/piped_kernel.cuh"
#include "backends/cuda/matmul/piped_output.cuh"
#include "backends/cuda/matmul/scaled_operands.cuh"

namespace lockstep::cuda::piped {
namespace {

template <Form How>
class ShortScaledTile {
 public:
  static constexpr Format kFormat = Format::kScaled;
  static constexpr Form kForm = How;
  static constexpr bool kIsShort = true;
  static constexpr int kJobTiles = kWarps;
  static constexpr int kMost = kShortScaledTokens;

  __device__ ShortScaledTile(const Task& task, SharedAddress base)
      : task_(task), base_(base), stage_(base + offsetof(Shared, stage_barriers)) {}

  // Unit -1 is a rehearsal, as in `NarrowProduct::run_after`.
  __device__ __forceinline__ void run(Turn turn) {
    const ScaledLayout& layout = task_.product.weights.layout;
    const Job& job = dynamic_shared<Shared>()->jobs[0];
    int count = task_.tokens;
    int units = 0;
    const int tile_offset = uniform(warp_index()) * task_.tile_bytes;
    WideSums<kMost> sums{};
#pragma unroll 1
    for (int index = uniform(-1); index < units; ++index) {
      if (index >= 0) stage_.wait_until_filled();
      const SharedAddress stage = stage_start(task_, base_, stage_);
      publish_input();
      ScaledOperands unit(layout, stage + tile_offset);
      unit.add_to<kRoom>(sums, layout, {stage + kWarps * task_.tile_bytes, task_.tokens}, count);
      if (index >= 0) {
        arrive_as_warp(stage_.emptied());
        stage_.advance(task_.stages);
      } else {
        sums = {};
        Cursor(base_ + offsetof(Shared, job_barriers)).wait_until_filled();
        count = uniform(job.count);
        units = uniform(job.units);
        turn.wait();
      }
    }
    if constexpr (How == Form::kMix) {
      mix_tile(task_, base_, stage_, sums, job, count);
    } else {
      store_tile(task_.product.out, sums, job, count);
    }
  }

 private:
  static constexpr int kRoom = How == Form::kMix ? 48 : 64;  // see `add_to`

  const Task& task_;
  SharedAddress base_;
  Cursor stage_;
};

}  // namespace

void launch_short_scaled(Context& context, Task task, int jobs) {
  const Packed& weights = task.product.weights;
  task.input_sums = sum_inputs(context, task.product, false);
  task.tile_bytes = round_up(weights.unit_stride, kLineBytes);
  const auto launch_jobs = task.normed.empty() ? launch_short_kernel<ShortScaledTile<Form::kWhole>>
                                               : launch_short_kernel<ShortScaledTile<Form::kMix>>;
  launch_jobs(context, task, ScaledInput::size_bytes(weights.layout, task.tokens), jobs);
}

}  // namespace lockstep::cuda::piped
