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

}  // namespace lockstep
