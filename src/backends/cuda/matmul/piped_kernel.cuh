// The piped product's kernel, around the warps that multiply. Their class says how many tiles and tokens a job has, and
// whether the kernel `kIsShort`: small enough to start beside another.
#pragma once

#include <algorithm>

#include "backends/cuda/matmul/piped_feed.cuh"
#include "backends/cuda/matmul/warpgroup.cuh"

namespace lockstep::cuda::piped {

template <typename Multiplier>
struct Piped : Kernel {
  static constexpr bool kIsShort = Multiplier::kIsShort;
  static constexpr int kThreads = kWarps * 32 + kFetchers;
  static constexpr int kBlocksPerMultiprocessor = kIsShort && kStartsEarly ? 2 : 1;
  static constexpr int kRegisters = 168;
  static constexpr int kFetcherRegisters = Multiplier::kFormat != Format::kScaled ? 40 : kHasWarpgroups ? 56 : 72;
  static constexpr int kMaxSharedBytes = kPortableSharedBytes;
  static constexpr int kHopperSharedBytes = kIsShort ? kHopperAloneBytes : kHopperBytes;
  Task task;

  [[nodiscard]] Footprint footprint() const {
    return {.writes = {task.product.written(task.groups.pairs_per_row), task.tickets, task.totals}};
  }

  __device__ __forceinline__ void run(Turn turn) const {
    const SharedAddress base = shared_base();
    Cursor(base + offsetof(Shared, stage_barriers)).init(task.stages);
    Cursor(base + offsetof(Shared, job_barriers)).init(kJobs);
    __syncthreads();
    const bool fetches = uniform(warp_index()) >= kWarps;
    if (!kIsShort || !fetches) turn.wait();
    if (fetches) {
      if constexpr (kIsShort) return Feed<Multiplier>(task, base).run_one(turn);
      trade_registers<kFetcherRegisters, kRegisters>();
      Feed<Multiplier>(task, base).run();
    } else {
      if constexpr (!kIsShort) trade_registers<(3 * kRegisters - kFetcherRegisters) / 2, kRegisters>();
      Multiplier(task, base).run();
    }
  }
};

// Up to a block a multiprocessor.
template <typename Multiplier>
void launch_kernel(Context& context, const Task& task, int jobs) {
  launch(context, Piped<Multiplier>{{}, task}, std::min(jobs, context.multiprocessors()),
         sizeof(Shared) + task.stages * task.stage_bytes);
}

// Those for group scales are in a file of their own, which halves the wait for the compiler.
int most_scaled_tokens(const Context& context);
void launch_scaled(Context& context, Task task, Form form, int jobs);

}  // namespace lockstep::cuda::piped
