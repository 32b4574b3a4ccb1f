// Where the time of loading matrices to the GPU went.
#pragma once

#include <chrono>

namespace lockstep {

// The mean over the readers.
struct LoadTimes {
  double reading_seconds = 0;
  double waiting_seconds = 0;  // for a copy to leave their buffer
  double calling_seconds = 0;  // to queue a copy
};

// Adds the seconds that `work` takes to `seconds`.
template <typename Work>
void add_time(double& seconds, const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

class Backend;

// Those since the last call; zeros for any backend but CUDA's.
LoadTimes take_cuda_load_times(Backend& backend);

}  // namespace lockstep
