// What each CUDA kernel needs of a GPU, as the compiler reported it during this build. No GPU is needed.
#pragma once

#include <string>
#include <vector>

namespace lockstep {

struct KernelLimits {
  std::string kernel;
  int architecture = 0;  // such as 90. A kernel is listed for those that it is launched on
  int registers = 0;     // a thread
  int spill_bytes = 0;   // stored
  int static_shared_bytes = 0;
  int dynamic_shared_bytes = 0;  // the most that a launch may ask for
  int threads = 0;
};

// Empty in a build without nvcc.
std::vector<KernelLimits> cuda_kernel_limits();

}  // namespace lockstep
