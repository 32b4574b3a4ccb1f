#include "server/limits/heap_keeper.h"

#include <malloc.h>

#include <chrono>

namespace lockstep {

HeapKeeper::HeapKeeper() {
  constexpr int kHeaps = 8;
  // Unless they are set, these two rise with the largest block that was ever freed.
  constexpr int kKeptAtEndBytes = 512 << 10;
  constexpr int kMappedAloneBytes = 4 << 20;
  mallopt(M_ARENA_MAX, kHeaps);
  mallopt(M_TRIM_THRESHOLD, kKeptAtEndBytes);
  mallopt(M_MMAP_THRESHOLD, kMappedAloneBytes);

  thread_ = std::jthread([this](const std::stop_token& ending) {
    constexpr std::chrono::seconds kInterval(2);
    const std::stop_callback wake(ending, [this] { stop_.ring(); });
    while (!stop_.wait(kInterval)) {
      if (served_.exchange(false)) malloc_trim(0);
    }
  });
}

}  // namespace lockstep
