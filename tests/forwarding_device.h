#pragma once

#include "ops/backend.h"

namespace lockstep {

// Passes everything on to another backend's device, so that a test can change one thing. Run models on `backend()`.
class ForwardingDevice : public Device {
 public:
  explicit ForwardingDevice(const Backend& inner) : inner_(inner.device), backend_(inner.with(*this)) {}

  Backend& backend() { return backend_; }

  [[nodiscard]] DeviceInfo info() const override { return inner_.info(); }
  Buffer allocate(size_t size_bytes) override { return inner_.allocate(size_bytes); }
  Buffer allocate_staging(size_t size_bytes) override { return inner_.allocate_staging(size_bytes); }
  void upload(void* device, const void* host, size_t size_bytes) override { inner_.upload(device, host, size_bytes); }
  void download(void* host, const void* device, size_t size_bytes) override {
    inner_.download(host, device, size_bytes);
  }
  void copy(void* to, const void* from, size_t size_bytes) override { inner_.copy(to, from, size_bytes); }
  void wait() override { inner_.wait(); }
  void forget(uint64_t key_bits) override { inner_.forget(key_bits); }
  std::vector<LaunchTime> profile(const std::function<void()>& work) override { return inner_.profile(work); }
  double measure_bandwidth() override { return inner_.measure_bandwidth(); }

 private:
  Device& inner_;
  Backend backend_;
};

}  // namespace lockstep
