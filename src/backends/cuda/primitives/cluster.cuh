// Blocks of a cluster write to each other's shared memory. Only Hopper's code has these instructions.
#pragma once

#include "backends/cuda/primitives/bulk.cuh"

namespace lockstep::cuda {

// For the host, which does not see the architecture.
#ifdef __CUDACC__
constexpr bool kLaunchesClusters = true;
#else
constexpr bool kLaunchesClusters = false;  // the emulator runs one block at a time
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr bool kHasClusters = true;

// A barrier from `init_bulk` will end its first phase once this many bytes have been sent to it.
__device__ inline void expect_sent_bytes(SharedAddress barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ inline void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The same place in another block's shared memory.
__device__ inline SharedAddress in_block(int rank, SharedAddress own) {
  SharedAddress other;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(other) : "r"(own), "r"(rank));
  return other;
}

__device__ inline void send(SharedAddress to, uint4 v, SharedAddress barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
               "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(barrier)
               : "memory");
}

#else

constexpr bool kHasClusters = false;

__device__ inline void expect_sent_bytes(SharedAddress, int) {}
__device__ inline void sync_cluster() {}
__device__ inline SharedAddress in_block(int, SharedAddress own) { return own; }
__device__ inline void send(SharedAddress, uint4, SharedAddress) {}

#endif

}  // namespace lockstep::cuda
