#include "backends/cpu/thread_pool.h"

#include <algorithm>
#include <chrono>
#include <system_error>

#include "base/error.h"

namespace lockstep {
namespace {

constexpr int64_t kLeastSharedCycles = 40'000;
constexpr int64_t kGrainCycles = 8'000;

// Bridges the gap between two ops of a pass, and is short enough to cost little on a busy machine.
template <typename Ready>
void spin_briefly(const Ready& ready) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(30);
  while (!ready() && std::chrono::steady_clock::now() < deadline) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
}

}  // namespace

ThreadPool::ThreadPool(int threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) helpers_.emplace_back([this, thread] { help(thread); });
  } catch (const std::system_error& error) {
    stop();
    fail("cannot start {} threads: {}", threads, error.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  posted_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::run_erased(int count, int64_t task_cycles, const void* task, Call call) {
  if (helpers_.empty() || count < 2 || count * task_cycles < kLeastSharedCycles) {
    for (int index = 0; index < count; ++index) call(task, index, 0);
    return;
  }
  Job job{task, call, count, static_cast<int>(std::max<int64_t>(1, kGrainCycles / task_cycles))};
  {
    const std::lock_guard lock(mutex_);
    job_ = &job;
    ++posts_;
  }
  posted_.notify_all();
  drain(job, 0);

  // Only helpers that joined are waited for: one that the system has not yet woken holds nothing up.
  spin_briefly([this] { return helping_ == 0; });
  std::unique_lock lock(mutex_);
  job_ = nullptr;
  finished_.wait(lock, [this] { return helping_ == 0; });
  if (job.failure) std::rethrow_exception(job.failure);
}

void ThreadPool::drain(Job& job, int thread) {
  try {
    for (int first = job.next.fetch_add(job.grain); first < job.count; first = job.next.fetch_add(job.grain)) {
      const int end = std::min(first + job.grain, job.count);
      for (int index = first; index < end; ++index) job.call(job.task, index, thread);
    }
  } catch (...) {
    const std::lock_guard lock(mutex_);
    if (!job.failure) job.failure = std::current_exception();
    job.next = job.count;
  }
}

void ThreadPool::help(int thread) {
  uint64_t seen = 0;
  while (true) {
    spin_briefly([&] { return posts_ != seen; });
    std::unique_lock lock(mutex_);
    posted_.wait(lock, [&] { return stopping_ || posts_ != seen; });
    if (stopping_) return;
    seen = posts_;
    if (job_ == nullptr) continue;
    Job& job = *job_;
    ++helping_;
    lock.unlock();
    drain(job, thread);
    lock.lock();
    if (--helping_ == 0) finished_.notify_one();
  }
}

}  // namespace lockstep
