#include "base/workers.h"

#include <sched.h>

#include <algorithm>

namespace lockstep {

Workers::Workers(int most_threads) {
  cpu_set_t allowed;
  const int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  for (int i = 1; i < std::min(most_threads, cores); ++i) threads_.emplace_back([this] { serve(); });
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

}  // namespace lockstep
