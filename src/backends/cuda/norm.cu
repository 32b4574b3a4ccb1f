#include "backends/cuda/norm.cuh"

#include "backends/cuda/launch.cuh"
#include "backends/cuda/ops.h"

namespace lockstep::cuda {
namespace {

struct NormRows : Kernel {
  static constexpr int kThreads = kNormThreads;
  static constexpr int kBlocksPerMultiprocessor = 4;
  static constexpr int kMaxSharedBytes = kPortableSharedBytes;
  NormTask task;

  __device__ void run(Turn turn) const {
    const auto stream = static_cast<int>(blockIdx.x % task.streams);
    const Octet weights = first_norm_weights(task, stream);
    turn.wait();
    auto* sums = reinterpret_cast<float*>(dynamic_shared() + 2 * task.width);
    normalize<1>(task, {stream, static_cast<int>(blockIdx.x / task.streams), 1, true, dynamic_shared(), 0, sums},
                 weights);
  }
};

}  // namespace

void launch_norm(Context& context, const NormTask& task) {
  launch(context, NormRows{{}, task}, task.values.count * task.streams,
         task.width * sizeof(Bf16) + task.groups() * sizeof(float));
}

void norm(Context& context, const Norm& norm, Rows residual, Rows pending, Rows out) {
  launch_norm(context,
              {residual, pending, nullptr, norm.weight.data<float>(), norm.epsilon, 1, out.width, residual, out});
}

}  // namespace lockstep::cuda
