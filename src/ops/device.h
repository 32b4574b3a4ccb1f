#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "ops/tensor.h"

namespace lockstep {

// What the engine suits to a device. The defaults are a GPU's.
struct DeviceTraits {
  // Small passes are padded to the kernels' tiles, and recorded once for each size.
  bool records_passes = true;
  int prompt_rows = 8192;      // in a pass, unless memory is short
  int least_paced_rows = 512;  // of a prompt, in a pass that live sequences wait for
  int timed_context = 1024;    // at which rounds are timed at start-up

  // The memory plan leaves alone so many bytes, so many for each layer of a recorded pass, and a share of what is free.
  size_t headroom_bytes = size_t{256} << 20;
  size_t recording_bytes = size_t{64} << 10;
  double headroom_share = 0;
  // The prompt cache's default cap is this share of the room, up to so many bytes.
  double cache_share = 0.75;
  size_t most_cache_bytes = size_t{32} << 30;
  // What a load takes beyond the weights, by rounding and staging: 0.4 GiB for Flash Next on an H100.
  size_t loading_bytes = size_t{128} << 20;
  double loading_share = 1.0 / 160;
};

struct DeviceInfo {
  std::string backend;     // "cpu" or "cuda"
  std::string name;        // for people
  std::string generation;  // what decides the bits, such as "sm_90"
  size_t total_bytes = 0;
  size_t free_bytes = 0;
  bool is_host = false;        // its memory is the host's, and untouched parts of a buffer cost nothing
  bool is_integrated = false;  // a GPU that shares one memory with the host. `free_bytes` then counts the file cache
  DeviceTraits traits;
  size_t host_free_bytes = 0;  // beside a GPU

  [[nodiscard]] bool shares_host_memory() const { return is_host || is_integrated; }
};

// One kernel launch, or on the CPU one op.
struct LaunchTime {
  std::string op;
  std::string kernel;
  int call = 0;  // counts the op calls of the profiled work from 0
  double microseconds = 0;
};

// A processor's memory, and its one ordered queue of work.
class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  [[nodiscard]] virtual DeviceInfo info() const = 0;

  // Contents are arbitrary. Both throw an Error when there is no room.
  virtual Buffer allocate(size_t size_bytes) = 0;
  virtual Buffer allocate_staging(size_t size_bytes) = 0;  // host memory that copies fastest; for any thread

  // Copies are queued. Staging memory must be left alone until `wait`; any other source is free at once.
  virtual void upload(void* device, const void* host, size_t size_bytes) = 0;
  virtual void download(void* host, const void* device, size_t size_bytes) = 0;
  virtual void copy(void* to, const void* from, size_t size_bytes) = 0;
  virtual void wait() = 0;

  // For memory in which each rank has other bytes. On the host they lie in the ranks' order, `size_bytes` for each.
  virtual void upload_shares(void* device, const void* host, size_t size_bytes) { upload(device, host, size_bytes); }
  virtual void download_shares(void* host, const void* device, size_t size_bytes) {
    download(host, device, size_bytes);
  }
  // Throws an Error if it is known to have failed, even while it was idle.
  virtual void expect_working() {}

  // Queues `work`, which may hold ops and copies with staging memory. A device may record it the first time it sees
  // `key`, and later replay that without calling it: equal keys promise equal calls with equal arguments.
  virtual void replay(uint64_t /*key*/, const std::function<void()>& work) { work(); }
  // Records without running, so that the first `replay` is as fast as the others.
  virtual void record(uint64_t /*key*/, const std::function<void()>& /*work*/) {}

  // Gives up the recordings whose key has all of these bits. With none named, also the scratch memory that grew.
  virtual void forget(uint64_t /*key_bits*/) {}

  // Runs `work` once as `replay` would, waits, and says where the time went.
  virtual std::vector<LaunchTime> profile(const std::function<void()>& work) = 0;
  // Bytes a second that this device reads from its memory, measured now.
  virtual double measure_bandwidth() = 0;

  // Waits for what is queued.
  template <typename T>
  std::vector<T> fetch(const T* data, size_t count) {
    std::vector<T> values(count);
    download(values.data(), data, count * sizeof(T));
    wait();
    return values;
  }
};

// Takes a device's memory and counts it. For a dry run it only counts, and gives addresses that must not be followed.
class Allocator {
 public:
  explicit Allocator(Device& device, RunKind kind = RunKind::kReal) : device_(device), kind_(kind) {}

  [[nodiscard]] RunKind kind() const { return kind_; }
  [[nodiscard]] size_t size_bytes() const { return size_bytes_; }  // without staging memory
  void count(size_t size_bytes) { size_bytes_ += size_bytes; }

  Buffer allocate(size_t size_bytes) {
    count(size_bytes);
    return kind_ == RunKind::kDry ? nowhere(size_bytes) : device_.allocate(size_bytes);
  }
  Buffer allocate_staging(size_t size_bytes) {
    return kind_ == RunKind::kDry ? nowhere(size_bytes) : device_.allocate_staging(size_bytes);
  }

 private:
  static Buffer nowhere(size_t size_bytes) {
    alignas(256) static std::byte place;
    return {&place, size_bytes, [](void* /*data*/) {}};
  }

  Device& device_;
  RunKind kind_;
  size_t size_bytes_ = 0;
};

}  // namespace lockstep
