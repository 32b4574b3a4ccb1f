#include "backends/cuda/registry.h"

#include <cxxabi.h>

#include <cstdlib>
#include <memory>

namespace lockstep::cuda {
namespace {

std::deque<KernelEntry>& kernel_list() {
  static std::deque<KernelEntry> kernels;
  return kernels;
}

}  // namespace

int stand_in_architecture() { return LOCKSTEP_CUDA_STAND_IN; }

std::string readable_name(std::string_view mangled) {
  std::string name(mangled);
  const std::unique_ptr<char, decltype(&std::free)> plain(abi::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr),
                                                          std::free);
  if (plain) name = plain.get();
  for (const std::string_view noise : {"(anonymous namespace)::", "lockstep::", "cuda::", " "}) {
    for (size_t at = name.find(noise); at != std::string::npos; at = name.find(noise)) name.erase(at, noise.size());
  }
  return name;
}

const KernelEntry* register_kernel(KernelEntry entry) { return &kernel_list().emplace_back(std::move(entry)); }

const std::deque<KernelEntry>& registered_kernels() { return kernel_list(); }

}  // namespace lockstep::cuda
