#include "backends/cpu/thread_pool.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "base/error.h"

namespace lockstep {
namespace {

constexpr int64_t kHeavyTask = 1 << 20;

TEST(ThreadPool, RunsEachTaskOnceInEveryJob) {
  ThreadPool pool(4);
  for (int count = 0; count < 300; ++count) {
    std::vector<int> runs(count);
    pool.run(count, count % 2 == 0 ? kHeavyTask : 1000, [&](int task, int thread) {
      ASSERT_LT(thread, pool.threads());
      ++runs[task];
    });
    ASSERT_EQ(std::ranges::count(runs, 1), count);
  }
}

TEST(ThreadPool, HelpersTakeTasks) {
  ThreadPool pool(3);
  std::atomic<int> arrived = 0;
  std::atomic<int> threads = 0;
  // No task ends before all three have begun.
  pool.run(3, kHeavyTask, [&](int /*task*/, int thread) {
    threads |= 1 << thread;
    ++arrived;
    while (arrived < 3) std::this_thread::yield();
  });
  EXPECT_EQ(threads, 0b111);
}

TEST(ThreadPool, PassesOnAnExceptionAndStaysUsable) {
  ThreadPool pool(3);
  EXPECT_THROW(pool.run(50, kHeavyTask, [](int task, int /*thread*/) { fail("task {}", task); }), Error);
  std::atomic<int> runs = 0;
  pool.run(50, kHeavyTask, [&](int /*task*/, int /*thread*/) { ++runs; });
  EXPECT_EQ(runs, 50);
}

}  // namespace
}  // namespace lockstep
