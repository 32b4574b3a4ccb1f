#include "backends/cpu/thread_pool.h"

#include <algorithm>
#include <chrono>
#include <system_error>

#include "base/error.h"
#include "base/numbers.h"

namespace lockstep {
namespace {

// Less work stays on the calling thread.
constexpr int64_t kLeastSharedCycles = 10'000;
constexpr int64_t kLeastWakingCycles = 100'000;
constexpr int64_t kGrainCycles = 4'000;

// Bridges the gap between two ops of a pass, and is short enough to cost little on a busy machine.
template <typename Ready>
bool spin_briefly(const Ready& ready) {
  if (ready()) return true;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
  do {
    for (int spin = 0; spin < 16; ++spin) {
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
      if (ready()) return true;
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(std::max(threads, 1)) {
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
  const bool all_sleep = sleeping_ == std::ssize(helpers_);
  if (helpers_.empty() || count < 2 || count * task_cycles < (all_sleep ? kLeastWakingCycles : kLeastSharedCycles)) {
    for (int index = 0; index < count; ++index) call(task, index, 0);
    return;
  }
  const auto grain = static_cast<int>(std::max<int64_t>(1, kGrainCycles / task_cycles));
  Job job{task, call, grain, std::min(threads(), ceil_div(count, grain))};
  for (int share = 0; share < job.shares; ++share) {
    shares_[share].next.store(static_cast<int>(int64_t{count} * share / job.shares), std::memory_order_relaxed);
    shares_[share].end = static_cast<int>(int64_t{count} * (share + 1) / job.shares);
  }
  job_ = &job;
  ++posts_;
  if (sleeping_ > 0) wake(posted_);
  drain(job, 0);

  // Only helpers that joined are waited for: one that the system has not yet woken holds nothing up.
  job_ = nullptr;
  const auto all_left = [this] { return helping_ == 0; };
  if (!spin_briefly(all_left)) {
    std::unique_lock lock(mutex_);
    caller_sleeps_ = true;
    finished_.wait(lock, all_left);
    caller_sleeps_ = false;
  }
  if (job.failure) std::rethrow_exception(job.failure);
}

// Passing through the mutex makes sure that a thread which is going to sleep has got there.
void ThreadPool::wake(std::condition_variable& sleepers) {
  mutex_.lock();
  mutex_.unlock();
  sleepers.notify_all();
}

void ThreadPool::drain(Job& job, int thread) {
  try {
    for (int turn = 0; turn < job.shares; ++turn) {
      Share& share = shares_[(thread + turn) % job.shares];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const int first = share.next.fetch_add(job.grain, std::memory_order_relaxed);
        const int end = std::min(first + job.grain, share.end);
        for (int index = first; index < end; ++index) job.call(job.task, index, thread);
      }
    }
  } catch (...) {
    const std::lock_guard lock(mutex_);
    if (!job.failure) job.failure = std::current_exception();
    for (int share = 0; share < job.shares; ++share) shares_[share].next = shares_[share].end;
  }
}

void ThreadPool::help(int thread) {
  uint64_t seen = 0;
  const auto called = [&] { return stopping_ || posts_ != seen; };
  while (true) {
    if (!spin_briefly(called)) {
      std::unique_lock lock(mutex_);
      ++sleeping_;
      posted_.wait(lock, called);
      --sleeping_;
    }
    if (stopping_) return;
    seen = posts_;
    // Counted in first: the caller either waits for this thread, or has already taken the job away.
    ++helping_;
    if (Job* job = job_) drain(*job, thread);
    if (--helping_ == 0 && caller_sleeps_) wake(finished_);
  }
}

}  // namespace lockstep
