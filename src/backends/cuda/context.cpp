#include "backends/cuda/context.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/restoring.h"

namespace lockstep::cuda {
namespace {

// Passes of few rows split their sums over more blocks, and so can need more scratch than the largest pass does.
constexpr size_t kLeastScratchBytes = size_t{192} << 20;
constexpr size_t kMostStamps = 1 << 17;

// Plans follow the code that runs, which need not be the GPU's own.
int code_generation(const cudaDeviceProp& properties) {
  return stand_in_architecture() != 0 ? stand_in_architecture() / 10 : properties.major;
}

}  // namespace

Context::Context(const cudaDeviceProp& properties)
    : multiprocessors_(properties.multiProcessorCount),
      hopper_(code_generation(properties) == 9),
      trades_registers_(hopper_ || (code_generation(properties) == 12 && properties.minor <= 1)),
      overlaps_launches_(code_generation(properties) >= 9),
      alone_bytes_(overlaps_launches_ ? static_cast<int>(properties.sharedMemPerMultiprocessor / 2 -
                                                         properties.reservedSharedMemPerBlock + 128)
                                      : 0),
      counters_(allocate_device(kCounters * sizeof(int32_t))) {
  check(cudaMemsetAsync(counters_.data(), 0, counters_.size_bytes(), queue()), "clearing counters");
  scratch_.push_back(allocate_device(kLeastScratchBytes));
  for (const KernelEntry& kernel : registered_kernels()) {
    if (kernel.hopper_only && !hopper_) continue;
    check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               std::max(kernel.shared_limit(hopper_), alone_bytes_)),
          kernel.name);
    // Kernels can share a multiprocessor only if they agree on how much of its cache is shared memory.
    if (overlaps_launches_ && !kernel.loads_weights)
      check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributePreferredSharedMemoryCarveout, 100), kernel.name);
  }
}

bool Context::admit(const KernelEntry& kernel, const Footprint& footprint) {
  if (is_aside_) return false;
  running_.start(kernel.name, footprint);
  const bool follows_load = std::exchange(follows_load_, kernel.loads_weights);
  return overlaps_launches_ && !kernel.loads_weights && !follows_load;
}

cudaStream_t Context::ordered_queue() {
  join();
  running_.end_all();
  return queue();
}

void Context::launch_aside(const std::function<void()>& work) {
  if (sizing_) return;
  check(cudaEventRecord(forked_.get(), queue_.get()), "forking the queue");
  check(cudaStreamWaitEvent(aside_.get(), forked_.get(), 0), "forking the queue");
  is_forked_ = true;
  const Restoring aside(is_aside_, true);
  work();
}

void Context::join() {
  if (!std::exchange(is_forked_, false)) return;
  check(cudaEventRecord(joined_.get(), aside_.get()), "joining the queue");
  check(cudaStreamWaitEvent(queue_.get(), joined_.get(), 0), "joining the queue");
  follows_load_ = true;
}

cudaStream_t Context::queue_between_kernels() {
  follows_load_ = true;
  return ordered_queue();
}

void Context::begin_op(const char* name) {
  scratch_taken_ = 0;
  op_ = name;
  ++call_;
}

std::byte* Context::take_scratch(size_t size_bytes) {
  const size_t offset = scratch_taken_;
  scratch_taken_ += round_up<size_t>(size_bytes, 256);
  scratch_peak_ = std::max(scratch_peak_, scratch_taken_);
  if (sizing_) return scratch_.back().data();
  if (scratch_taken_ > scratch_.back().size_bytes()) scratch_.push_back(allocate_device(scratch_taken_ * 3 / 2));
  return scratch_.back().data() + offset;
}

RowsView Context::scratch_rows(int count, int width) {
  const int stride = round_up(width, kRowAlignment);
  return {scratch<Bf16>(static_cast<size_t>(count) * stride), count, width, stride};
}

size_t Context::reserve_scratch(const std::function<void()>& largest, RunKind kind) {
  const Restoring only_counts(sizing_, true);
  scratch_peak_ = 0;
  largest();
  size_t held = scratch_peak_ > scratch_.back().size_bytes() ? scratch_peak_ : 0;
  const bool grows = held > 0 && kind == RunKind::kReal;
  for (const Buffer& block : scratch_) held += block.size_bytes();
  if (grows) scratch_.push_back(allocate_device(scratch_peak_));
  return held;
}

void Context::begin_timeline() {
  stamps_ = allocate_device(kMostStamps * sizeof(uint64_t));
  timeline_.clear();
  call_ = -1;
}

uint64_t* Context::stamp_for(const KernelEntry& kernel) {
  if (!stamps_ || is_aside_) return nullptr;
  if (timeline_.size() == kMostStamps) fail("cannot profile more than {} launches", kMostStamps);
  timeline_.push_back({op_, kernel.name, call_, 0});
  return stamps_.data<uint64_t>() + timeline_.size() - 1;
}

std::vector<LaunchTime> Context::end_timeline() {
  const Buffer stamps = std::exchange(stamps_, {});
  std::vector<LaunchTime> launches = std::exchange(timeline_, {});
  if (launches.empty()) return launches;
  std::vector<uint64_t> nanoseconds(launches.size());
  check(cudaMemcpyAsync(nanoseconds.data(), stamps.data(), nanoseconds.size() * sizeof(uint64_t),
                        cudaMemcpyDeviceToHost, queue()),
        "reading a profile");
  check(cudaStreamSynchronize(queue()), "reading a profile");
  launches.pop_back();  // the last launch only marks the end
  for (size_t i = 0; i < launches.size(); ++i) {
    launches[i].microseconds = static_cast<double>(nanoseconds[i + 1] - nanoseconds[i]) / 1000;
  }
  return launches;
}

}  // namespace lockstep::cuda
