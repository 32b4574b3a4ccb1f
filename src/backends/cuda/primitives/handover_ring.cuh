// A ring in shared memory whose entries some threads of a block fill and other warps empty, each at their own pace.
#pragma once

#include "backends/cuda/primitives/arithmetic.cuh"
#include "backends/cuda/primitives/handover.cuh"

namespace lockstep::cuda {

// One thread's place in it. Each entry has two barriers.
template <int FillingThreads, int EmptyingWarps>
class HandoverRing {
 public:
  static constexpr int kEntryBytes = 2 * kBarrierBytes;

  __device__ explicit HandoverRing(SharedAddress barriers) : barriers_(barriers) {}

  // By the whole block, before a barrier of it.
  __device__ void init(int entries) const {
    if (threadIdx.x != 0) return;
#pragma unroll 1
    for (int entry = 0; entry < entries; ++entry) {
      init_handover(barriers_ + entry * kEntryBytes, FillingThreads);
      init_handover(barriers_ + entry * kEntryBytes + kBarrierBytes, EmptyingWarps);
    }
  }

  [[nodiscard]] __device__ int index() const { return index_; }
  [[nodiscard]] __device__ SharedAddress filled() const { return barriers_ + index_ * kEntryBytes; }
  [[nodiscard]] __device__ SharedAddress emptied() const { return filled() + kBarrierBytes; }
  __device__ void wait_until_filled() const { wait_for_handover(filled(), parity_); }
  __device__ void wait_until_emptied() const { wait_for_handover(emptied(), parity_ ^ 1); }
  __device__ void advance(int entries) {
    const bool wraps = ++index_ == entries;
    index_ = wraps ? 0 : index_;
    parity_ ^= wraps ? 1 : 0;
  }

 private:
  SharedAddress barriers_;
  int index_ = 0;
  int parity_ = 0;
};

__device__ inline void arrive_as_warp(SharedAddress barrier) {
  __syncwarp();
  if (thread_in_warp() == 0) arrive_at(barrier);
}

}  // namespace lockstep::cuda
