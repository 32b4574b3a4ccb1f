// Where the time of loading matrices to the GPU went.
#pragma once

#include <chrono>

namespace lockstep {

struct LoadTimes {
  double reading_seconds = 0;
  double waiting_seconds = 0;  // for the GPU's copies and packing
  double allocating_seconds = 0;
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
