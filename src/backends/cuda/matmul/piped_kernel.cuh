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
  static constexpr bool kScaled = Multiplier::kFormat == Format::kScaled;
  static constexpr int kBlocksPerMultiprocessor = kIsShort && (kScaled ? kHasWarpgroups : kStartsEarly) ? 2 : 1;
  static constexpr bool kTrades = !kIsShort || (kScaled && kHasWarpgroups);
  static constexpr int kRegisters = kIsShort ? 80 : 168;
  static constexpr int kFetcherRegisters = kIsShort ? 48 : !kScaled ? 40 : kHasWarpgroups ? 56 : 72;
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
    if constexpr (!kIsShort) turn.wait();
    // On sm_120 it would spill if it were kept through the trade.
    const auto own_base = [&] { return kHasWarpgroups ? base : shared_base(); };
    if (uniform(warp_index()) >= kWarps) {
      if constexpr (kTrades) trade_registers<kFetcherRegisters, kRegisters>();
      if constexpr (kIsShort) return Feed<Multiplier>(task, own_base()).run_one(turn);
      Feed<Multiplier>(task, own_base()).run();
    } else {
      if constexpr (kTrades) trade_registers<(3 * kRegisters - kFetcherRegisters) / 2, kRegisters>();
      if constexpr (kIsShort) {
        Multiplier(task, own_base()).run(turn);
      } else {
        Multiplier(task, own_base()).run();
      }
    }
  }
};

// Up to a block a multiprocessor.
template <typename Multiplier>
void launch_kernel(Context& context, const Task& task, int jobs) {
  launch(context, Piped<Multiplier>{{}, task}, std::min(jobs, context.multiprocessors()),
         sizeof(Shared) + task.stages * task.stage_bytes);
}

// A block a job. The task has its `tile_bytes`. False, with nothing launched, unless two stages fit.
template <typename Multiplier>
bool launch_short_kernel(Context& context, Task task, int input_bytes, int jobs) {
  const int budget = (context.hopper() ? kHopperHalfBytes : kPortableSharedBytes) - static_cast<int>(sizeof(Shared));
  task.stage_bytes =
      std::max(kWarps * task.tile_bytes + input_bytes, Multiplier::kForm == Form::kMix ? kNormedBytes : 0);
  task.stages = std::min(kMostStages, budget / task.stage_bytes);
  if (task.stages < 2) return false;
  task.read_once = task.token_blocks == 1;
  const bool alone = context.hopper() && jobs <= context.multiprocessors();
  launch(context, Piped<Multiplier>{{}, task}, jobs,
         alone ? kHopperAloneBytes : sizeof(Shared) + task.stages * task.stage_bytes);
  return true;
}

// Those for group scales are in files of their own, which halves the wait for the compiler.
inline constexpr int kShortScaledTokens = 32;
bool launch_short_scaled(Context& context, Task task, int jobs);
int most_scaled_tokens(const Context& context);
void launch_scaled(Context& context, Task task, Form form, int jobs);

}  // namespace lockstep::cuda::piped
