// What the machine offers, within the limits of the process's container.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "ops/tensor.h"

namespace lockstep {

std::string processor_name();

// Throws an Error when there is no room. A large buffer is on huge pages, where the system gives them.
Buffer allocate_host(size_t size_bytes);

// Lays weights end to end, so that small ones get huge pages too and a pass reads one long stream. A block goes
// back to the system with the last of its pieces.
class WeightArena {
 public:
  std::shared_ptr<std::byte> allocate(size_t size_bytes);

 private:
  std::weak_ptr<Buffer> block_;
  size_t used_bytes_ = 0;
};

}  // namespace lockstep
