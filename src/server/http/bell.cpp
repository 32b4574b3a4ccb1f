#include "server/http/bell.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <array>
#include <cerrno>
#include <system_error>

namespace lockstep {

Bell::Bell() : event_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (event_.get() < 0) throw std::system_error(errno, std::generic_category(), "cannot create an event");
}

void Bell::ring() const noexcept { eventfd_write(fd(), 1); }

void Bell::silence() const {
  eventfd_t rings = 0;
  eventfd_read(fd(), &rings);
}

bool Bell::wait(std::chrono::milliseconds most) const {
  pollfd watched{.fd = fd(), .events = POLLIN};
  return poll(&watched, 1, static_cast<int>(most.count())) > 0;
}

bool Bell::wait_or_stop(const Bell& stop, std::chrono::milliseconds most) const {
  std::array<pollfd, 2> watched{{{.fd = stop.fd(), .events = POLLIN}, {.fd = fd(), .events = POLLIN}}};
  poll(watched.data(), watched.size(), static_cast<int>(most.count()));
  return watched[0].revents != 0;
}

BellRinger::BellRinger() : thread_([this](const std::stop_token& stop) { run(stop); }) {}

void BellRinger::ring(std::shared_ptr<const Bell> bell) {
  {
    const std::lock_guard lock(mutex_);
    due_.push_back(std::move(bell));
    if (due_.size() > 1) return;
  }
  wanted_.notify_one();
}

void BellRinger::run(const std::stop_token& stop) {
  std::vector<std::shared_ptr<const Bell>> bells;
  while (true) {
    {
      std::unique_lock lock(mutex_);
      if (!wanted_.wait(lock, stop, [this] { return !due_.empty(); })) return;
      bells.swap(due_);
    }
    for (const auto& bell : bells) bell->ring();
    bells.clear();
  }
}

}  // namespace lockstep
