#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace lockstep {

// Those that the process may run on, within its container's quota.
int usable_cores();

// Threads that sleep between jobs, for host work that shares the cores with a backend.
class Workers {
 public:
  // No more than the usable cores. The caller counts as one.
  explicit Workers(int most_threads);
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers();

  // Calls work(first, end) on pieces of `grain` items that cover [0, count), and waits. `work` must not throw.
  void run(size_t count, size_t grain, const std::function<void(size_t, size_t)>& work);
  // Calls work(index) for each index under `count`. It throws what a plain loop would have: the lowest index's failure.
  void for_each(size_t count, size_t grain, const std::function<void(size_t)>& work);

 private:
  void serve();
  void take_pieces();

  std::mutex mutex_;
  std::condition_variable wake_;
  std::condition_variable idle_;
  const std::function<void(size_t, size_t)>* work_ = nullptr;
  size_t count_ = 0;
  size_t grain_ = 0;
  std::atomic<size_t> next_ = 0;
  int busy_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

void for_each_on_all_cores(size_t count, const std::function<void(size_t)>& work);

}  // namespace lockstep
