#include "ranks/links.h"

#include <poll.h>
#include <sys/socket.h>

#include <cstdlib>

#include "base/error.h"
#include "base/log.h"

namespace lockstep {
namespace {

constexpr std::chrono::milliseconds kPulseInterval(250);
constexpr std::chrono::seconds kMostSilence(15);
// For a rank that lives, but does not do what it was asked. No GPU takes this long from one exchange to the next.
constexpr std::chrono::seconds kMostLag(25);
constexpr std::chrono::seconds kMostAborting(3);

}  // namespace

Links::Links(int rank, std::vector<RankSockets> sockets) : rank_(rank) {
  for (RankSockets& own : sockets) {
    limit_receiving(own.pulse, kMostSilence);
    links_.emplace_back(std::move(own), rank == 0 ? count() + 1 : 0);
  }
  watch_ = std::jthread([this](const std::stop_token& ending) { watch(ending); });
}

Links::~Links() {
  is_dismissed_ = true;
  watch_.request_stop();
  const std::lock_guard lock(mutex_);
  if (rank_ == 0 && loss_.empty()) send_pulse({.dismisses = true});
  for (const Link& link : links_) shutdown(link.sockets.pulse.get(), SHUT_RD);
}

void Links::send(std::span<const std::byte> bytes) { unsent_.insert(unsent_.end(), bytes.begin(), bytes.end()); }

void Links::flush() {
  if (unsent_.empty()) return;
  for (Link& link : links_) transfer(link, [&] { return send_whole(link.sockets.calls, unsent_); });
  constexpr size_t kMostKeptBytes = size_t{16} << 20;
  unsent_.clear();
  if (unsent_.capacity() > kMostKeptBytes) unsent_.shrink_to_fit();
}

void Links::receive(int link, std::span<std::byte> bytes) {
  flush();
  transfer(links_[link], [&] { return receive_whole(links_[link].sockets.calls, bytes); });
  expect_working();
}

void Links::transfer(Link& link, const std::function<bool()>& move) {
  if (rank_ == 0 && !is_patient) link.awaited_since = Clock::now();
  const bool has_moved = move();
  link.awaited_since = kNever;
  if (has_moved) return;
  // Its last pulse may say why.
  std::unique_lock lock(mutex_);
  lost_.wait_for(lock, std::chrono::seconds(1), [this] { return !loss_.empty(); });
  lock.unlock();
  lose(fmt::format("rank {} has gone", link.rank));
}

void Links::guard(Exchange* exchange) {
  const std::lock_guard lock(mutex_);
  exchange_ = exchange;
}

void Links::lose(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  if (!loss_.empty()) return;
  loss_ = reason;
  lost_at_ = Clock::now();
  Pulse last;
  reason.copy(last.loss.data(), last.loss.size() - 1);
  if (!is_dismissed_) send_pulse(last);
  for (const Link& link : links_) shutdown(link.sockets.calls.get(), SHUT_RDWR);
  if (exchange_ != nullptr && !is_dismissed_) exchange_->abort();
  lost_.notify_all();
}

void Links::expect_working() const {
  const std::lock_guard lock(mutex_);
  if (!loss_.empty()) throw Error(loss_);
}

void Links::send_pulse(const Pulse& pulse) const {
  for (const Link& link : links_) ::send(link.sockets.pulse.get(), &pulse, sizeof pulse, MSG_NOSIGNAL | MSG_DONTWAIT);
}

void Links::watch(const std::stop_token& ending) {
  std::vector<pollfd> polled;
  polled.reserve(links_.size());
  for (const Link& link : links_) polled.push_back({link.sockets.pulse.get(), POLLIN, 0});
  for (Clock::time_point next_pulse; !ending.stop_requested();) {
    std::unique_lock lock(mutex_);
    if (!loss_.empty()) {
      if (Clock::now() - std::max(lost_at_, device_since_.load()) > kMostAborting && !is_dismissed_) {
        log_info("error: {}", loss_);
        std::_Exit(1);
      }
      lock.unlock();
      std::this_thread::sleep_for(kPulseInterval / 10);
      continue;
    }
    if (Clock::now() >= next_pulse) {
      send_pulse({calls_});
      next_pulse = Clock::now() + kPulseInterval;
    }
    lock.unlock();
    poll(polled.data(), polled.size(), kPulseInterval.count());
    for (size_t index = 0; index < polled.size(); ++index) {
      if (polled[index].revents != 0) hear(links_[index]);
    }
    look_for_hangs();
  }
}

void Links::hear(Link& link) {
  Pulse pulse;
  if (!receive_whole(link.sockets.pulse, std::as_writable_bytes(std::span(&pulse, 1))))
    return lose(fmt::format("rank {} has gone", link.rank));
  link.heard = Clock::now();
  link.calls = pulse.calls;
  pulse.loss.back() = 0;
  if (pulse.dismisses) is_dismissed_ = true;
  if (pulse.dismisses || pulse.loss.front() != 0) lose(pulse.dismisses ? "rank 0 has stopped" : pulse.loss.data());
}

void Links::look_for_hangs() {
  const Clock::time_point now = Clock::now();
  for (const Link& link : links_) {
    if (now - link.heard > kMostSilence)
      lose(fmt::format("rank {} has been silent for {} s", link.rank, kMostSilence.count()));
    if (now - link.awaited_since.load() > kMostLag)
      lose(fmt::format("rank {} has hung for {} s", link.rank, kMostLag.count()));
  }
  if (const std::lock_guard lock(mutex_); exchange_ != nullptr && exchange_->progress() != progress_) {
    progress_ = exchange_->progress();
    progressed_at_ = now;
  }
  if (rank_ != 0 || is_patient || now - std::max(device_since_.load(), progressed_at_) <= kMostLag) return;
  const uint64_t fewest = std::ranges::min_element(links_, {}, &Link::calls)->calls;
  std::string behind;
  for (const Link& link : links_) {
    if (link.calls == fewest) behind += fmt::format("{}rank {}", behind.empty() ? "" : " or ", link.rank);
  }
  lose(fmt::format("the GPU has waited {} s for {}, or has itself hung", kMostLag.count(), behind));
}

}  // namespace lockstep
