// One warp's weights on their way through shared memory. No other warp takes part, so none waits for it.
#pragma once

#include "backends/cuda/primitives/arithmetic.cuh"
#include "backends/cuda/primitives/bulk.cuh"

namespace lockstep::cuda {

__device__ inline int64_t uniform_offset(int64_t offset) {
  return int64_t{uniform(static_cast<int>(offset >> 32))} << 32 |
         static_cast<uint32_t>(uniform(static_cast<int>(offset)));
}

// Equal runs of bytes, such as the same slice of several tiles. A stage never holds parts of two.
struct WeightRuns {
  const std::byte* next;
  int count;
  int bytes;
  int gap_bytes;  // from the end of one to the start of the next
};

class WeightRing {
 public:
  __device__ WeightRing(SharedAddress stages, SharedAddress barriers, int stage_count, int stage_bytes, bool read_once)
      : stages_(stages),
        barriers_(barriers),
        stage_count_(stage_count),
        stage_bytes_(stage_bytes),
        policy_(cache_policy(read_once)) {
    if (thread_in_warp() < stage_count) init_bulk(barriers + thread_in_warp() * kBarrierBytes);
    fence_bulk();
    __syncwarp();
  }

  // Fetches the first `stages`. If `paced`, each is asked for when the one before it has arrived: a flood of requests
  // would triple the latency of the running kernel's loads.
  __device__ void start(const WeightRuns& runs, int stages, bool paced = false) {
    runs_ = runs;
    run_left_ = runs.bytes;
#pragma unroll 1
    for (int stage = 0; stage < stages && runs_.count > 0; ++stage) {
      if (paced && stage > 0) wait_for_bulk(barriers_ + (stage - 1) * kBarrierBytes, 0);
      fetch(stage);
    }
  }

  // In place of `start`, and again whenever all that it fetched has been popped. The stages must still fit.
  __device__ void restart(const WeightRuns& runs, int stage_bytes) {
    runs_ = runs;
    run_left_ = runs.bytes;
    stage_bytes_ = stage_bytes;
    __syncwarp();
#pragma unroll 1
    for (int ahead = 0; ahead < stage_count_ && runs_.count > 0; ++ahead)
      fetch(stage_ + ahead - (stage_ + ahead < stage_count_ ? 0 : stage_count_));
  }

  // Fetches the stages that `start` left out.
  __device__ void fill_from(int first) {
#pragma unroll 1
    for (int stage = first; stage < stage_count_ && runs_.count > 0; ++stage) fetch(stage);
  }

  // The oldest stage.
  [[nodiscard]] __device__ SharedAddress front(bool waits = true) const {
    if (waits) wait_for_bulk(barriers_ + stage_ * kBarrierBytes, parity_);
    return slot(stage_);
  }

  // Refills the oldest stage, whose values every thread has used in a product, or read before a fence.
  __device__ void pop() {
    if (runs_.count > 0) {
      __syncwarp();
      fetch(stage_);
    }
    const bool wraps = ++stage_ == stage_count_;
    stage_ = wraps ? 0 : stage_;
    parity_ ^= wraps ? 1 : 0;
  }

 private:
  [[nodiscard]] __device__ SharedAddress slot(int stage) const { return stages_ + stage * stage_bytes_; }

  __device__ void fetch(int stage) {
    const int bytes = min(stage_bytes_, run_left_);
    copy_bulk(slot(stage), runs_.next, bytes, barriers_ + stage * kBarrierBytes, policy_);
    const bool ends = bytes == run_left_;
    runs_.next += static_cast<uint32_t>(ends ? bytes + runs_.gap_bytes : bytes);
    run_left_ = ends ? runs_.bytes : run_left_ - bytes;
    runs_.count -= ends ? 1 : 0;
  }

  SharedAddress stages_;
  SharedAddress barriers_;
  int stage_count_;
  int stage_bytes_;
  uint64_t policy_;
  int stage_ = 0;
  int parity_ = 0;
  WeightRuns runs_{};  // what is left to fetch
  int run_left_ = 0;
};

}  // namespace lockstep::cuda
