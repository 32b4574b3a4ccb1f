// Every kernel that can be launched. `launch` enters a kernel here before main runs, so none can be left out.
#pragma once

#include <deque>
#include <string>
#include <string_view>

namespace lockstep::cuda {

struct KernelEntry {
  std::string name;  // its type, without namespaces
  const void* function = nullptr;
  int threads = 0;
  int max_shared_bytes = 0;  // dynamic
  int hopper_shared_bytes = 0;
  bool hopper_only = false;
  bool loads_weights = false;  // launched by the backend itself, never by an op
  bool can_run = true;

  [[nodiscard]] int shared_limit(bool hopper) const {
    return hopper && hopper_shared_bytes > 0 ? hopper_shared_bytes : max_shared_bytes;
  }
};

// In a build that runs another GPU's code on Hopper, that GPU's architecture, such as 80 or 120. Else 0.
int stand_in_architecture();

// A mangled type or symbol as people write it, without namespaces.
std::string readable_name(std::string_view mangled);

const KernelEntry* register_kernel(KernelEntry entry);
const std::deque<KernelEntry>& registered_kernels();

}  // namespace lockstep::cuda
