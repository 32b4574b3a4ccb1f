#include "backends/cuda/runtime.h"

#include <algorithm>
#include <atomic>

#include "base/error.h"
#include "base/workers.h"
#include "checkpoint/files.h"

namespace lockstep::cuda {
namespace {

void check_allocation(cudaError_t status, size_t size_bytes, std::string_view where) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // a refused allocation must not fail the next launch
  fail("cannot allocate {:.2f} GiB {}: {}", static_cast<double>(size_bytes) / (1 << 30), where,
       cudaGetErrorString(status));
}

constexpr size_t kDriverPageBytes = size_t{2} << 20;

std::atomic<size_t>& taken_bytes() {
  static std::atomic<size_t> total = 0;
  return total;
}

Buffer counted_buffer(void* data, size_t size_bytes, size_t device_bytes, std::function<void(void*)> release) {
  taken_bytes() += device_bytes;
  return {data, size_bytes, [device_bytes, release = std::move(release)](void* memory) {
            release(memory);
            taken_bytes() -= device_bytes;
          }};
}

}  // namespace

void check(cudaError_t status, std::string_view action) {
  if (status != cudaSuccess) fail("CUDA: {}: {}", action, cudaGetErrorString(status));
}

Queue create_queue() {
  cudaStream_t queue = nullptr;
  check(cudaStreamCreateWithFlags(&queue, cudaStreamNonBlocking), "creating a stream");
  return Queue(queue);
}

Event create_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  return Event(event);
}

Buffer allocate_device(size_t size_bytes) {
  void* data = nullptr;
  check_allocation(cudaMalloc(&data, std::max<size_t>(size_bytes, 1)), size_bytes, "on the GPU");
  // Small ones share the driver's pages.
  const size_t rounded = round_up(size_bytes, size_bytes > kDriverPageBytes / 2 ? kDriverPageBytes : 512);
  return counted_buffer(data, size_bytes, rounded, [](void* memory) { cudaFree(memory); });
}

// The driver faults pages in on one thread, which is most of the time that pinning takes.
Buffer allocate_pinned(size_t size_bytes) {
  constexpr size_t kFaultedTogetherBytes = size_t{16} << 20;
  const size_t table_bytes = size_bytes / 512;  // eight for each of the host's pages
  if (size_bytes < 8 * kFaultedTogetherBytes) {
    void* data = nullptr;
    check_allocation(cudaMallocHost(&data, std::max<size_t>(size_bytes, 1)), size_bytes, "of pinned host memory");
    return counted_buffer(data, size_bytes, table_bytes, [](void* memory) { cudaFreeHost(memory); });
  }
  const Mapping mapping = map_memory(round_up(size_bytes, kDriverPageBytes));
  for_each_on_all_cores(ceil_div(size_bytes, kFaultedTogetherBytes), [&](size_t piece) {
    const size_t end = std::min(size_bytes, (piece + 1) * kFaultedTogetherBytes);
    for (size_t at = piece * kFaultedTogetherBytes; at < end; at += 4096) mapping.data.get()[at] = {};
  });
  check_allocation(cudaHostRegister(mapping.data.get(), mapping.size_bytes, cudaHostRegisterMapped), size_bytes,
                   "of pinned host memory");
  return counted_buffer(mapping.data.get(), size_bytes, table_bytes,
                        [mapping](void* memory) { cudaHostUnregister(memory); });
}

size_t allocated_device_bytes() { return taken_bytes(); }

}  // namespace lockstep::cuda
