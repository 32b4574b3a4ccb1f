// What src/backends/cuda/primitives/bulk.cuh does, in plain C++. A copy spoils its target at once, and lands when it is
// awaited.
#pragma once

#include <cstring>
#include <map>

#include "backends/cuda/primitives/shared.cuh"

namespace lockstep::cuda {

constexpr int kBarrierBytes = 8;

struct EmulatedBulk {
  SharedAddress to;
  const std::byte* from;
  int bytes;
};
inline std::map<SharedAddress, EmulatedBulk> bulks_in_flight;

inline void init_bulk(SharedAddress barrier) {
  if (bulks_in_flight.contains(barrier)) emulator::crash("an earlier block ended with a bulk copy in flight");
  shared_at<int64_t>(barrier) = 0;
}

inline void fence_bulk() {}

inline uint64_t cache_policy(bool) { return 0; }

inline void copy_bulk(SharedAddress to, const std::byte* from, int bytes, SharedAddress barrier, uint64_t) {
  if (threadIdx.x % 32 != 0) return;
  if ((to | reinterpret_cast<uintptr_t>(from) | bytes) % 16 != 0) emulator::crash("a misaligned bulk copy");
  if (!bulks_in_flight.emplace(barrier, EmulatedBulk{to, from, bytes}).second)
    emulator::crash("a barrier's phase began before the last one was awaited");
  std::memset(dynamic_shared() + to, 0xFF, bytes);
  emulator::note_progress();
}

inline void wait_for_bulk(SharedAddress barrier, int parity) {
  int64_t& phase = shared_at<int64_t>(barrier);
  while (phase == parity && !bulks_in_flight.contains(barrier)) emulator::pause();
  if (phase != parity) return;
  const EmulatedBulk bulk = bulks_in_flight.extract(barrier).mapped();
  std::memcpy(dynamic_shared() + bulk.to, bulk.from, bulk.bytes);
  phase = 1 - parity;
  emulator::note_progress();
}

}  // namespace lockstep::cuda
