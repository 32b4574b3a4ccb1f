#include "backends/cuda/ops/norm.cuh"

#include "backends/cuda/launch.cuh"
#include "backends/cuda/ops/ops.h"

namespace lockstep::cuda {
namespace {

// A thread holds `Chunks` times eight columns in registers.
template <int Chunks>
struct NormRows : Kernel {
  static constexpr int kThreads = 512;
  static constexpr int kBlocksPerMultiprocessor = Chunks == 1 ? 3 : 1;
  NormTask task;

  [[nodiscard]] Footprint footprint() const {
    return {.writes = {task.written, task.normed}, .releases_early = task.releases_early};
  }

  __device__ void run(Turn turn) const {
    __shared__ float group_sums[Chunks * kThreads / 32];
    turn.release_early();
    const auto row = static_cast<int>(blockIdx.x / task.streams);
    const auto stream = static_cast<int>(blockIdx.x % task.streams);
    const auto column = [](int chunk) { return static_cast<int>(chunk * blockDim.x + threadIdx.x) * 8; };
    const int offset = stream * task.width;
    Octet weights[Chunks] = {};
#pragma unroll
    for (int i = 0; i < Chunks; ++i) {
      if (column(i) < task.width) weights[i] = Octet::load(task.weight + offset + column(i));
    }
    turn.wait();

    const float gate = task.gates != nullptr && !task.pending.empty() ? task.gates[blockIdx.x] : 1;
    uint4 values[Chunks] = {};
    uint4 pending[Chunks] = {};
#pragma unroll
    for (int i = 0; i < Chunks; ++i) {
      if (column(i) >= task.width) continue;
      values[i] = *reinterpret_cast<const uint4*>(task.values.row(row) + offset + column(i));
      if (!task.pending.empty()) pending[i] = *reinterpret_cast<const uint4*>(task.pending.row(row) + column(i));
    }
#pragma unroll
    for (int i = 0; i < Chunks; ++i) {
      const float squares = write_back(values[i], pending[i], gate);
      if (thread_in_warp() == 0) group_sums[column(i) / kNormGroupColumns] = squares;
    }
    __syncthreads();
    float squares = 0;
#pragma unroll 5
    for (int group = 0; group < task.groups(); ++group) squares += group_sums[group];
    const float factor = norm_factor(task, squares);
#pragma unroll
    for (int i = 0; i < Chunks; ++i) {
      if (column(i) >= task.width) continue;
      if (!task.pending.empty()) *reinterpret_cast<uint4*>(task.written.row(row) + offset + column(i)) = values[i];
      *reinterpret_cast<uint4*>(task.normed.row(row) + offset + column(i)) = normed(values[i], factor, weights[i]);
    }
  }
};

template <int Chunks>
void launch_chunks(Context& context, const NormTask& task) {
  launch(context, NormRows<Chunks>{{}, task}, task.values.count * task.streams, 0,
         32 * ceil_div(task.groups(), Chunks));
}

}  // namespace

void launch_norm(Context& context, const NormTask& task) {
  constexpr int kChunkColumns = 8 * NormRows<1>::kThreads;
  if (task.width <= kChunkColumns) return launch_chunks<1>(context, task);
  if (task.width > 4 * kChunkColumns)
    fail("the CUDA backend norms up to {} values, found {}", 4 * kChunkColumns, task.width);
  launch_chunks<4>(context, task);
}

void run(Context& context, const op::Normalize& call) {
  const auto& [norm, residual, pending, out] = call;
  launch_norm(context,
              {residual, pending, nullptr, norm.weight.data<float>(), norm.epsilon, 1, out.width, residual, out});
}

}  // namespace lockstep::cuda
