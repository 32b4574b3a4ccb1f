#include "backends/cuda/probes.h"

#include "backends/cuda/launch.cuh"

namespace lockstep::cuda {
namespace {

struct MarkEnd : Kernel {
  static constexpr int kThreads = 32;
  static constexpr bool kLoadsWeights = true;

  __device__ void run(Turn turn) const { turn.wait(); }
};

struct ReadMemory : Kernel {
  static constexpr int kThreads = 256;
  static constexpr int kReads = 8;  // a thread
  static constexpr bool kLoadsWeights = true;
  uint4* chunks;

  __device__ void run(Turn turn) const {
    turn.wait();
    uint4* mine = chunks + size_t{blockIdx.x} * kThreads * kReads + threadIdx.x;
    uint32_t mixed = 0;
#pragma unroll
    for (int i = 0; i < kReads; ++i) {
      const uint4 chunk = load_streaming(mine + i * kThreads);
      mixed += chunk.x ^ chunk.y ^ chunk.z ^ chunk.w;
    }
    if (mixed == 0x9E3779B9U) mine->x = mixed;  // keeps the reads alive
  }
};

}  // namespace

void mark_end(Context& context) { launch(context, MarkEnd{}, 1); }

void read_memory(Context& context, const Buffer& memory) {
  const size_t blocks = memory.size_bytes() / (sizeof(uint4) * ReadMemory::kThreads * ReadMemory::kReads);
  launch(context, ReadMemory{{}, memory.data<uint4>()}, static_cast<unsigned>(blocks));
}

}  // namespace lockstep::cuda
