// Checked calls of the CUDA runtime, and an owner for each kind of handle.
#pragma once

#include <cuda_runtime.h>

#include <memory>
#include <string_view>
#include <type_traits>

#include "ops/tensor.h"

namespace lockstep::cuda {

// Throws an Error that names `action` and the runtime's cause.
void check(cudaError_t status, std::string_view action);

template <auto Destroy>
struct Destroyer {
  template <typename T>
  void operator()(T* handle) const {
    Destroy(handle);
  }
};
template <typename Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<Destroy>>;

using Queue = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using Graph = Owned<cudaGraph_t, cudaGraphDestroy>;
using GraphExec = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

Queue create_queue();
Event create_event();
Buffer allocate_device(size_t size_bytes);
// Kernels can read and write it too.
Buffer allocate_pinned(size_t size_bytes);
// What those two now take of the GPU's memory, in the whole process, with the driver's rounding and page tables.
size_t allocated_device_bytes();

}  // namespace lockstep::cuda
