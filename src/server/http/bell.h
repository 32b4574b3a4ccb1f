#pragma once

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "base/descriptor.h"

namespace lockstep {

// A signal that a thread can wait for together with a socket.
class Bell {
 public:
  Bell();

  void ring() const noexcept;  // safe in a signal handler
  void silence() const;
  // Returns whether it has rung.
  bool wait(std::chrono::milliseconds most) const;
  // Waits for this bell or for `stop`, and returns whether `stop` has rung.
  [[nodiscard]] bool wait_or_stop(const Bell& stop, std::chrono::milliseconds most) const;
  [[nodiscard]] int fd() const { return event_.get(); }

 private:
  Descriptor event_;
};

// Rings bells from a thread of its own, so that a round wakes one thread and not one for each of its streams.
class BellRinger {
 public:
  BellRinger();

  void ring(std::shared_ptr<const Bell> bell);

 private:
  void run(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any wanted_;
  std::vector<std::shared_ptr<const Bell>> due_;
  std::jthread thread_;
};

}  // namespace lockstep
