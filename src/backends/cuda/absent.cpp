// Stands in for the CUDA backend in a build without nvcc.
#include "backends/cuda/cuda.h"
#include "backends/cuda/limits.h"
#include "backends/cuda/weights/load_times.h"
#include "base/error.h"

namespace lockstep {

std::string cuda_unavailable_reason() { return "this build has no CUDA backend: nvcc was not found"; }

std::unique_ptr<Backend> make_cuda_backend(size_t /*most_bytes*/) { fail("{}", cuda_unavailable_reason()); }

int cuda_device_count() { return 0; }
std::string nccl_version() { fail("{}", cuda_unavailable_reason()); }
std::string make_nccl_ticket() { fail("{}", cuda_unavailable_reason()); }
std::unique_ptr<Exchange> make_nccl_exchange(const Backend& /*backend*/, const std::string& /*ticket*/) {
  fail("{}", cuda_unavailable_reason());
}

LoadTimes take_cuda_load_times(Backend& /*backend*/) { return {}; }

std::vector<KernelLimits> cuda_kernel_limits() { return {}; }

}  // namespace lockstep
