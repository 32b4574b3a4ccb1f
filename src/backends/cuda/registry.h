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
  bool hopper_only = false;
  bool loads_weights = false;  // launched by the backend itself, never by an op
};

// A mangled type or symbol as people write it, without namespaces.
std::string readable_name(std::string_view mangled);

const KernelEntry* register_kernel(KernelEntry entry);
const std::deque<KernelEntry>& registered_kernels();

}  // namespace lockstep::cuda
