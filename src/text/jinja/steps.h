// The limit on a template's work. A step is one node of the tree, or one item or kBytesPerStep of a value that is made,
// read or compared.
#pragma once

#include <cstddef>
#include <cstdint>

namespace lockstep::jinja {

inline constexpr int64_t kMostSteps = 20'000'000;
inline constexpr size_t kBytesPerStep = 256;

// While one lives, its thread's steps are counted.
class StepLimit {
 public:
  explicit StepLimit(int64_t most_steps);
  StepLimit(const StepLimit&) = delete;
  StepLimit& operator=(const StepLimit&) = delete;
  ~StepLimit();
};

// Each throws an Error past the limit.
void spend(size_t steps);
inline void spend_on_bytes(size_t size_bytes) { spend(size_bytes / kBytesPerStep); }

}  // namespace lockstep::jinja
