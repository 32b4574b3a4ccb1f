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
    int grain;
    int shares;
    std::exception_ptr failure;
  };
  // A thread starts on a run of neighbouring tasks, whose memory is then one stream, and goes on to the others' runs.
  struct alignas(64) Share {
    std::atomic<int> next = 0;
    int end = 0;
  };

  void run_erased(int count, int64_t task_cycles, const void* task, Call call);
  void drain(Job& job, int thread);
  void help(int thread);
  void wake(std::condition_variable& sleepers);
  void stop();

  std::vector<Share> shares_;
  // Threads watch these for a moment before they sleep. The mutex is only for sleeping, waking and failing.
  alignas(64) std::atomic<Job*> job_ = nullptr;
  std::atomic<uint64_t> posts_ = 0;
  std::atomic<int> helping_ = 0;
  std::atomic<int> sleeping_ = 0;
  std::atomic<bool> caller_sleeps_ = false;
  std::atomic<bool> stopping_ = false;
  alignas(64) std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable finished_;
  std::vector<std::thread> helpers_;
};

}  // namespace lockstep
