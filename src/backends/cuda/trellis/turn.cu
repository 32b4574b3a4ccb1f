#include "backends/cuda/trellis/turn.cuh"

#include "backends/cuda/primitives/halves.cuh"

namespace lockstep::cuda {
namespace {

// Grid: blocks of tokens, runs of inputs, parts. A warp takes one run of each token.
struct TurnInputs : Kernel {
  static constexpr int kWarps = 4;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kAtOnce = 4;
  TrellisTask task;

  // The product reads the groups before its own wait.
  [[nodiscard]] Footprint footprint() const { return {.writes = {task.turned}, .releases_early = !task.is_grouped()}; }

  __device__ void run(Turn turn) const {
    turn.release_early();
    if (task.is_grouped()) turn.wait();
    const TrellisTask::Share share = task.share_of(static_cast<int>(blockIdx.x));
    if (share.count == 0) return;
    const auto part = static_cast<int>(blockIdx.z);
    const int run = min(static_cast<int>(blockIdx.y) * kWarps + warp_index(), task.input_runs() - 1);
    const int column = run * kTurnedValues + 4 * thread_in_warp();
    const RunShare scales = task.scales_of(share, share.slot(part), run);
    if (!task.is_grouped()) turn.wait();
#pragma unroll 1
    for (int first = 0; first < share.count; first += kAtOnce) {
      int rows[kAtOnce];
      uint2 bits[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        rows[i] = task.row_of(share, min(first + i, share.count - 1));
        const Bf16* from = task.product.in.row(small_quotient(rows[i], task.groups.pairs_per_row)) + column;
        if (column < task.product.weights.columns) bits[i] = *reinterpret_cast<const uint2*>(from);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i >= share.count) break;
        RunShare values{{low_float(bits[i].x), high_float(bits[i].x), low_float(bits[i].y), high_float(bits[i].y)}};
        values.scale(scales);
        values.turn();
        task.turned[(size_t{task.first_run(part, rows[i])} + run) * 32 + thread_in_warp()] = {
            pack_f16(values.at[0], values.at[1]), pack_f16(values.at[2], values.at[3])};
      }
    }
  }
};

}  // namespace

void turn_inputs(Context& context, const TrellisTask& task) {
  TrellisTask own = task;
  // Few rows would leave most multiprocessors idle.
  if (!task.is_grouped() && task.product.in.count <= 256) own.tokens = TurnInputs::kAtOnce;
  launch(context, TurnInputs{{}, own},
         dim3(own.blocks(), ceil_div(own.input_runs(), TurnInputs::kWarps), own.product.weights.trellis.parts));
}

}  // namespace lockstep::cuda
