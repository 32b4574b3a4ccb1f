// Makes the program's CPU backend fail as a GPU does: from SIGUSR1 on, every wait for it throws.
#include <atomic>
#include <csignal>
#include <memory>

#include "base/error.h"
#include "forwarding_device.h"

namespace lockstep {
namespace {

std::atomic<bool>& device_lost() {
  static std::atomic<bool> lost = false;
  return lost;
}

class FailingDevice final : public ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;

  void wait() override {
    if (device_lost()) fail("the device fell off the bus");
    ForwardingDevice::wait();
  }
};

}  // namespace

// The linker's --wrap gives these two their meaning.
std::unique_ptr<Backend> make_real_backend(int threads) asm("__real__ZN8lockstep16make_cpu_backendEi");
// NOLINTNEXTLINE(misc-use-internal-linkage)
std::unique_ptr<Backend> make_failing_backend(int threads) asm("__wrap__ZN8lockstep16make_cpu_backendEi");

std::unique_ptr<Backend> make_failing_backend(int threads) {
  static_cast<void>(std::signal(SIGUSR1, [](int) { device_lost() = true; }));
  const auto device = std::make_shared<FailingDevice>(*make_real_backend(threads));
  return std::make_unique<Backend>(Backend{*device, device->backend().weights, device->backend().ops, device});
}

}  // namespace lockstep
