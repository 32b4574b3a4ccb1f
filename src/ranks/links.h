// One rank's links to the others, and the watch over them. Once any rank is lost, all are: nothing is tried again.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "ops/ranks.h"
#include "ranks/sockets.h"

namespace lockstep {

// Rank 0 has a link to each other rank, and those have one to it. One thread sends and receives at a time.
class Links {
 public:
  Links(int rank, std::vector<RankSockets> sockets);
  Links(const Links&) = delete;
  Links& operator=(const Links&) = delete;
  ~Links();  // on rank 0, tells the others that their work is done

  [[nodiscard]] int count() const { return static_cast<int>(links_.size()); }

  // To every link. It is held back until `flush` or `receive`. A failure shows in `expect_working`.
  void send(std::span<const std::byte> bytes);
  void flush();
  // Throws what `expect_working` does.
  void receive(int link, std::span<std::byte> bytes);

  template <typename T>
  void send_value(const T& value) {
    static_assert(std::is_trivially_copyable_v<T>);
    send(std::as_bytes(std::span(&value, 1)));
  }
  template <typename T>
  T receive_value(int link = 0) {
    T value;
    receive(link, std::as_writable_bytes(std::span(&value, 1)));
    return value;
  }
  template <typename List>
  void send_list(const List& list) {
    send_value(list.size());
    send(std::as_bytes(std::span(list)));
  }
  template <typename List>
  List receive_list(int link = 0) {
    List list;
    list.resize(receive_value<size_t>(link));
    receive(link, std::as_writable_bytes(std::span(list)));
    return list;
  }

  // It is aborted at a loss. Null takes it back.
  void guard(Exchange* exchange);
  // The first reason counts, and the other ranks hear it.
  void lose(const std::string& reason);
  // Throws an Error with that reason.
  void expect_working() const;
  [[nodiscard]] bool is_dismissed() const { return is_dismissed_; }

  // While this is set, rank 0 waits for the others however long they take.
  std::atomic<bool> is_patient = false;

  // While one lives, this rank may be waiting for its GPU, and that for another rank's. If it lives on after a loss,
  // the process ends.
  class DeviceWait {
   public:
    explicit DeviceWait(Links& links) : links_(links) { links.device_since_ = Clock::now(); }
    DeviceWait(const DeviceWait&) = delete;
    DeviceWait& operator=(const DeviceWait&) = delete;
    ~DeviceWait() { links_.device_since_ = kNever; }

   private:
    Links& links_;
  };
  // A follower counts the calls that it has begun, so that rank 0 can name the one that is behind.
  void count_call() { ++calls_; }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr Clock::time_point kNever = Clock::time_point::max();

  struct Pulse {
    uint64_t calls = 0;
    bool dismisses = false;
    std::array<char, 503> loss{};
  };
  struct Link {
    Link(RankSockets own, int other) : sockets(std::move(own)), rank(other) {}

    RankSockets sockets;
    int rank;
    std::atomic<Clock::time_point> awaited_since = kNever;
    // These are the watch's.
    Clock::time_point heard = Clock::now();
    uint64_t calls = 0;
  };

  void transfer(Link& link, const std::function<bool()>& move);
  void send_pulse(const Pulse& pulse) const;
  void watch(const std::stop_token& ending);
  void hear(Link& link);
  void look_for_hangs();

  int rank_;
  std::deque<Link> links_;
  std::vector<std::byte> unsent_;
  std::atomic<uint64_t> calls_ = 0;
  std::atomic<Clock::time_point> device_since_ = kNever;
  std::atomic<bool> is_dismissed_ = false;

  mutable std::mutex mutex_;
  std::condition_variable lost_;
  std::string loss_;
  Clock::time_point lost_at_ = kNever;
  Exchange* exchange_ = nullptr;

  uint64_t progress_ = 0;  // these two are the watch's
  Clock::time_point progressed_at_;
  std::jthread watch_;
};

}  // namespace lockstep
