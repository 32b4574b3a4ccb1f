// What a report of a fault needs to say of the machine. It names no host, user or path.
#pragma once

#include <string>
#include <vector>

namespace lockstep {

struct MachineFact {
  std::string name;
  std::string value;
};

// The build, the system, the processor, the memory, and each GPU with its driver. It needs no working backend.
std::vector<MachineFact> machine_facts();

}  // namespace lockstep
