// What the machine offers, within the limits of the process's container.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "ops/tensor.h"

namespace lockstep {

int usable_cores();
std::string processor_name();

struct HostMemory {
  size_t total_bytes = 0;
  size_t free_bytes = 0;
};
HostMemory host_memory();

// Throws an Error when there is no room.
Buffer allocate_host(size_t size_bytes);

// Lays weights end to end on huge pages, where the system gives them, so that a pass reads one long stream. A block
// goes back to the system with the last of its pieces.
class WeightArena {
 public:
  std::shared_ptr<std::byte> allocate(size_t size_bytes);

 private:
  std::weak_ptr<Buffer> block_;
  size_t used_bytes_ = 0;
};

}  // namespace lockstep
