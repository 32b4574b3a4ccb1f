#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace lockstep {

// Runs numbered tasks on the calling thread and its helpers. Which thread takes which task varies from run to run,
// so a task's result must not depend on it. One thread calls it at a time, and never from inside a task.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);  // the caller included
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  [[nodiscard]] int threads() const { return static_cast<int>(helpers_.size()) + 1; }

  // Calls task(index, thread) for each index under `count`, and rethrows the first exception. `task_cycles` is a rough
  // cost: work that takes less than waking a helper stays on the calling thread.
  template <typename Task>
  void run(int count, int64_t task_cycles, const Task& task) {
    run_erased(count, task_cycles, &task,
               [](const void* erased, int index, int thread) { (*static_cast<const Task*>(erased))(index, thread); });
  }

 private:
  using Call = void (*)(const void* task, int index, int thread);
  struct Job {
    const void* task;
    Call call;
    int count;
    int grain;
    std::atomic<int> next = 0;
    std::exception_ptr failure;
  };

  void run_erased(int count, int64_t task_cycles, const void* task, Call call);
  void drain(Job& job, int thread);
  void help(int thread);
  void stop();

  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable finished_;
  Job* job_ = nullptr;
  bool stopping_ = false;
  // Written under the mutex; atomic so that a thread can watch them for a moment before it sleeps.
  std::atomic<uint64_t> posts_ = 0;
  std::atomic<int> helping_ = 0;
  std::vector<std::thread> helpers_;
};

}  // namespace lockstep
