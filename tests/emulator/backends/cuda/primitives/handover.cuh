// What src/backends/cuda/primitives/handover.cuh does, in plain C++. Copies land when their barrier is awaited.
#pragma once

#include <map>
#include <vector>

#include "backends/cuda/primitives/bulk.cuh"

namespace lockstep::cuda {

struct EmulatedHandover {
  int arrivals = 0;
  int arrived = 0;
  int parity = 0;
  std::vector<std::pair<unsigned, int>> copiers;  // a thread, and how many of its groups of copies must land
};
inline std::map<SharedAddress, EmulatedHandover> handovers;

inline void init_handover(SharedAddress barrier, int arrivals) { handovers[barrier] = {arrivals}; }

inline void arrive_at(SharedAddress barrier) {
  EmulatedHandover& handover = handovers.at(barrier);
  emulator::note_progress();
  if (++handover.arrived < handover.arrivals) return;
  handover.arrived = 0;
  handover.parity ^= 1;
}

inline void arrive_after_copies(SharedAddress barrier) {
  handovers.at(barrier).copiers.emplace_back(threadIdx.x, emulator::commit_copies());
  emulator::note_progress();
}

inline void wait_for_handover(SharedAddress barrier, int parity) {
  for (EmulatedHandover& handover = handovers.at(barrier); handover.parity == parity;) {
    if (handover.copiers.empty()) emulator::pause();
    if (handover.parity != parity) return;
    for (const auto& [thread, groups] : std::exchange(handover.copiers, {})) {
      emulator::land_copies_of(thread, groups);
      arrive_at(barrier);
    }
  }
}

inline void copy_before_arrival(SharedAddress to, const std::byte* from, int bytes, SharedAddress, uint64_t) {
  for (int offset = threadIdx.x % 32 * 16; offset < bytes; offset += 512) copy_async(to + offset, from + offset);
}

}  // namespace lockstep::cuda
