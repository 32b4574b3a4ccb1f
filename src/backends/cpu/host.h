// What the machine offers, within the limits of the process's container.
#pragma once

#include <cstddef>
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
// The same, on huge pages where the system gives them: for memory that is all written, and read again and again.
Buffer allocate_host_weights(size_t size_bytes);

}  // namespace lockstep
