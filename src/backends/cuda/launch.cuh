// A kernel is a struct: its members are its arguments, and it has
//
//     static constexpr int kThreads = ...;
//     Footprint footprint() const;  // unless it loads weights
//     __device__ void run(Turn turn) const;
//
// It derives from Kernel, whose other constants it may replace.
#pragma once

#include <typeinfo>

#include "backends/cuda/context.h"
#include "backends/cuda/primitives/shared.cuh"
#include "base/error.h"

namespace lockstep::cuda {

// Blocks that start early crowd onto the first multiprocessors that come free. With this much shared memory, which is
// over half of Hopper's, each has one to itself.
inline constexpr int kLoneBlockSharedBytes = 114 * 1024;

struct Kernel {
  static constexpr int kBlocksPerMultiprocessor = 1;  // the least that registers must allow
  static constexpr int kMaxSharedBytes = 0;           // dynamic
  static constexpr int kHopperSharedBytes = 0;        // if launches ask for more than that on Hopper
  static constexpr int kClusterBlocks = 1;
  static constexpr bool kHopperOnly = false;
  static constexpr bool kLoadsWeights = false;
  static constexpr bool kCanRun = true;  // in this build: the emulator lacks a few instructions
};

// A kernel starts while the one before it still runs. Until `wait` it writes no global memory. Every thread waits, or
// skips, before it returns.
struct Turn {
  uint64_t* stamp;
  bool releases_early;

  // If its footprint says so: a short kernel gives the next one longer to fetch its weights.
  __device__ void release_early() const {
    if (releases_early) release_next_kernel();
  }

  // A block that does not release the next kernel here does so later, or by its end.
  __device__ void wait(bool releases = true) const {
    uint64_t* mine = (threadIdx.x | blockIdx.x | blockIdx.y | blockIdx.z) == 0 ? stamp : nullptr;
    compute_now(mine);
    wait_for_previous_kernel();
    if (releases) release_next_kernel();
    if (mine != nullptr) *mine = clock_nanoseconds();
  }

  // In place of `wait`, for a block that finds it has no work: it gives its room up at once. The grid's first block
  // stays, so that the kernel still ends after the one before it.
  __device__ void skip() const {
    if ((blockIdx.x | blockIdx.y | blockIdx.z) == 0) return wait();
    forgo_previous_kernel();
  }
};

template <typename K>
__global__ void __launch_bounds__(K::kThreads, K::kBlocksPerMultiprocessor)
    entry(const __grid_constant__ K kernel, const Turn turn) {
  kernel.run(turn);
}

template <typename K>
inline const KernelEntry* const kRegistered = register_kernel({readable_name(typeid(K).name()),
                                                               reinterpret_cast<const void*>(&entry<K>), K::kThreads,
                                                               K::kMaxSharedBytes, K::kHopperSharedBytes,
                                                               K::kHopperOnly, K::kLoadsWeights, K::kCanRun});

template <typename K>
void launch(Context& context, const K& kernel, dim3 grid, size_t shared_bytes = K::kMaxSharedBytes,
            int threads = K::kThreads) {
  static_assert(K::kHopperOnly || K::kMaxSharedBytes <= kPortableSharedBytes);
  const KernelEntry& registered = *kRegistered<K>;
  const int limit = registered.shared_limit(context.hopper());
  if (shared_bytes > static_cast<size_t>(limit) && shared_bytes != static_cast<size_t>(context.alone_bytes())) {
    fail("{}: needs {} bytes of shared memory, over its limit of {}", registered.name, shared_bytes, limit);
  }
  if (context.sizing() || grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  Footprint footprint;
  if constexpr (!K::kLoadsWeights) footprint = kernel.footprint();
  if (context.admit(registered, footprint)) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (K::kClusterBlocks > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {K::kClusterBlocks, 1, 1};
  }
  cudaLaunchConfig_t config{};
  config.gridDim = grid;
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = context.queue();
  config.attrs = attributes;
  config.numAttrs = count;
  const Turn turn{context.stamp_for(registered), footprint.releases_early};
  check(cudaLaunchKernelEx(&config, entry<K>, kernel, turn), registered.name);
}

}  // namespace lockstep::cuda
