#include "backends/cuda/runtime.h"

#include <algorithm>

#include "base/error.h"

namespace lockstep::cuda {
namespace {

void check_allocation(cudaError_t status, size_t size_bytes, std::string_view where) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // a refused allocation must not fail the next launch
  fail("cannot allocate {:.2f} GiB {}: {}", static_cast<double>(size_bytes) / (1 << 30), where,
       cudaGetErrorString(status));
}

}  // namespace

void check(cudaError_t status, std::string_view action) {
  if (status != cudaSuccess) fail("CUDA: {}: {}", action, cudaGetErrorString(status));
}

Event create_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  return Event(event);
}

Buffer allocate_device(size_t size_bytes) {
  void* data = nullptr;
  check_allocation(cudaMalloc(&data, std::max<size_t>(size_bytes, 1)), size_bytes, "on the GPU");
  return {data, size_bytes, [](void* memory) { cudaFree(memory); }};
}

Buffer allocate_pinned(size_t size_bytes) {
  void* data = nullptr;
  check_allocation(cudaMallocHost(&data, std::max<size_t>(size_bytes, 1)), size_bytes, "of pinned host memory");
  return {data, size_bytes, [](void* memory) { cudaFreeHost(memory); }};
}

}  // namespace lockstep::cuda
