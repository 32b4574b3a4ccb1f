#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>

namespace lockstep {

// Holds new requests while the weights change, and counts the open ones. Any thread may use it. Each wait calls
// `check` now and then, which may throw.
class Gate {
 public:
  class Pass {
   public:
    Pass(Gate& gate, const std::function<void()>& check) : gate_(gate) {
      const std::unique_lock lock = gate_.await([&] { return gate_.is_open_; }, check);
      ++gate_.inside_;
    }
    Pass(const Pass&) = delete;
    Pass& operator=(const Pass&) = delete;
    ~Pass() {
      const std::lock_guard lock(gate_.mutex_);
      if (--gate_.inside_ == 0) gate_.changed_.notify_all();
    }

   private:
    Gate& gate_;
  };

  void set_open(bool is_open) {
    const std::lock_guard lock(mutex_);
    is_open_ = is_open;
    changed_.notify_all();
  }

  void await_empty(const std::function<void()>& check) {
    const std::unique_lock lock = await([&] { return inside_ == 0; }, check);
  }

 private:
  std::unique_lock<std::mutex> await(const std::function<bool()>& holds, const std::function<void()>& check) {
    std::unique_lock lock(mutex_);
    while (!changed_.wait_for(lock, std::chrono::milliseconds(100), holds)) {
      lock.unlock();
      check();
      lock.lock();
    }
    return lock;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  bool is_open_ = true;
  int inside_ = 0;
};

}  // namespace lockstep
