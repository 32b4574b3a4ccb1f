// Copies of a whole range into shared memory that end on a barrier: by the copy engine from sm_90 on, and by the warp's
// threads before that. Ranges are multiples of 16 bytes. Each copy is one phase of its barrier; the first has parity 0.
#pragma once

#include "backends/cuda/primitives/shared.cuh"

namespace lockstep::cuda {

constexpr int kBarrierBytes = 8;

// By one thread; `fence_bulk` follows.
__device__ inline void init_bulk(SharedAddress barrier) {
#if __CUDA_ARCH__ >= 900
  constexpr int kArrivals = 1;
#else
  constexpr int kArrivals = 32;
#endif
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "n"(kArrivals) : "memory");
}

// Orders this thread's reads and writes of shared memory before later bulk copies.
__device__ inline void fence_bulk() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Data that is read once leaves the L2 cache first, and so spares activations and code.
__device__ inline uint64_t cache_policy([[maybe_unused]] bool read_once) {
  uint64_t policy = 0;
#if __CUDA_ARCH__ >= 900
  if (read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
#endif
  return policy;
}

__device__ inline void copy_as_warp(SharedAddress to, const std::byte* from, int bytes) {
#pragma unroll 1
  for (int offset = static_cast<int>(threadIdx.x % 32) * 16; offset < bytes; offset += 512)
    copy_async(to + offset, from + offset);
}

// A whole warp calls this with equal arguments.
__device__ inline void copy_bulk(SharedAddress to, const std::byte* from, int bytes, SharedAddress barrier,
                                 [[maybe_unused]] uint64_t policy) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{.reg .pred one; elect.sync _|one, -1;"
      " @one mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2;"
      " @one cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;}"
      :
      : "r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
#else
  copy_as_warp(to, from, bytes);
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
#endif
}

__device__ inline void wait_for_bulk(SharedAddress barrier, int parity) {
#if __CUDA_ARCH__ >= 900
#define LOCKSTEP_WAIT "try_wait"
#else
#define LOCKSTEP_WAIT "test_wait"
#endif
  asm volatile("{.reg .pred done; again: mbarrier." LOCKSTEP_WAIT
               ".parity.shared.b64 done, [%0], %1; @!done bra again;}"
               :
               : "r"(barrier), "r"(parity)
               : "memory");
#undef LOCKSTEP_WAIT
}

}  // namespace lockstep::cuda
