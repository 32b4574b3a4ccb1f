// Barriers in shared memory at which some threads of a block arrive and others wait. The first phase has parity 0.
#pragma once

#include "backends/cuda/primitives/bulk.cuh"

namespace lockstep::cuda {

// By one thread, before a barrier of the whole block.
__device__ inline void init_handover(SharedAddress barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ inline void arrive_at(SharedAddress barrier) {
  asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(barrier) : "memory");
}

// This thread arrives once all of its `copy_async` so far have landed, and goes on meanwhile.
__device__ inline void arrive_after_copies(SharedAddress barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

// As `copy_bulk`, but it only holds up the barrier's phase, for which the warp then calls `arrive_after_copies`.
__device__ inline void copy_before_arrival(SharedAddress to, const std::byte* from, int bytes,
                                           [[maybe_unused]] SharedAddress barrier, [[maybe_unused]] uint64_t policy) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{.reg .pred one; elect.sync _|one, -1;"
      " @one mbarrier.expect_tx.shared.b64 [%3], %2;"
      " @one cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;}"
      :
      : "r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
#else
  copy_as_warp(to, from, bytes);
#endif
}

// The phase before the first, of parity 1, counts as ended.
__device__ inline void wait_for_handover(SharedAddress barrier, int parity) { wait_for_bulk(barrier, parity); }

}  // namespace lockstep::cuda
