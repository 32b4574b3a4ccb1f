#include "base/workers.h"

#include <sched.h>

#include <algorithm>
#include <exception>
#include <fstream>

#include "base/numbers.h"

namespace lockstep {

int usable_cores() {
  cpu_set_t allowed;
  int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                  ? CPU_COUNT(&allowed)
                  : static_cast<int>(std::thread::hardware_concurrency());
  std::ifstream limit("/sys/fs/cgroup/cpu.max");
  int quota = 0;
  int period = 0;
  if (limit >> quota >> period && period > 0) cores = std::min(cores, ceil_div(quota, period));
  return std::max(cores, 1);
}

Workers::Workers(int most_threads) {
  const int threads = std::min(most_threads, usable_cores());
  for (int i = 1; i < threads; ++i) threads_.emplace_back([this] { serve(); });
}

Workers::~Workers() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Workers::run(size_t count, size_t grain, const std::function<void(size_t, size_t)>& work) {
  if (count <= grain) return work(0, count);
  std::unique_lock lock(mutex_);
  work_ = &work;
  count_ = count;
  grain_ = grain;
  next_ = 0;
  lock.unlock();
  wake_.notify_all();
  take_pieces();
  // A thread that wakes late finds nothing left, so nobody waits for it.
  lock.lock();
  idle_.wait(lock, [this] { return busy_ == 0; });
}

void Workers::for_each(size_t count, size_t grain, const std::function<void(size_t)>& work) {
  std::mutex failing;
  std::exception_ptr failure;
  std::atomic<size_t> failed = count;  // the indices after it need not be tried
  run(count, grain, [&](size_t first, size_t end) {
    for (size_t index = first; index < end && index < failed; ++index) {
      try {
        work(index);
      } catch (...) {
        const std::lock_guard lock(failing);
        if (index > failed) return;
        failed = index;
        failure = std::current_exception();
      }
    }
  });
  if (failure) std::rethrow_exception(failure);
}

void Workers::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    wake_.wait(lock, [this] { return stopping_ || next_ < count_; });
    if (stopping_) return;
    ++busy_;
    lock.unlock();
    take_pieces();
    lock.lock();
    if (--busy_ == 0) idle_.notify_one();
  }
}

void Workers::take_pieces() {
  for (size_t first = next_.fetch_add(grain_); first < count_; first = next_.fetch_add(grain_)) {
    (*work_)(first, std::min(first + grain_, count_));
  }
}

void for_each_on_all_cores(size_t count, const std::function<void(size_t)>& work) {
  Workers(usable_cores()).for_each(count, 1, work);
}

}  // namespace lockstep
