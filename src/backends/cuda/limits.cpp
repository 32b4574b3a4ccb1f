#include "backends/cuda/limits.h"

#include <algorithm>
#include <charconv>
#include <sstream>

#include "backends/cuda/registry.h"
#include "base/error.h"

namespace lockstep {

// What `ptxas -v` printed; the build generates this function.
const char* ptxas_report();

namespace {

// The number that ends just before `unit`, or 0.
int number_before(std::string_view line, std::string_view unit) {
  const size_t end = line.find(unit);
  if (end == std::string_view::npos) return 0;
  int number = 0;
  std::from_chars(line.data() + line.rfind(' ', end - 1) + 1, line.data() + end, number);
  return number;
}

const cuda::KernelEntry& kernel_of_symbol(std::string_view symbol) {
  const std::string name = cuda::readable_name(symbol);
  const auto& kernels = cuda::registered_kernels();
  const auto found = std::ranges::find_if(
      kernels, [&](const cuda::KernelEntry& kernel) { return name.starts_with("voidentry<" + kernel.name + ">("); });
  if (found == kernels.end()) fail("the kernel {} was compiled but is not registered", name);
  return *found;
}

}  // namespace

std::vector<KernelLimits> cuda_kernel_limits() {
  std::vector<KernelLimits> all;
  std::istringstream report(ptxas_report());
  KernelLimits limits;
  bool launched = false;
  for (std::string line; std::getline(report, line);) {
    if (line.find("Compiling entry function") != std::string::npos) {
      const size_t start = line.find('\'') + 1;
      const cuda::KernelEntry& kernel = kernel_of_symbol(line.substr(start, line.find('\'', start) - start));
      limits = {.kernel = kernel.name, .threads = kernel.threads};
      limits.architecture = std::stoi(line.substr(line.rfind("'sm_") + 4));
      const bool hopper = limits.architecture == 90 && cuda::stand_in_architecture() == 0;
      limits.dynamic_shared_bytes = kernel.shared_limit(hopper);
      launched = !kernel.hopper_only || hopper;
    }
    limits.spill_bytes += number_before(line, " bytes spill stores");
    if (launched && line.find(": Used ") != std::string::npos) {
      limits.registers = number_before(line, " registers");
      limits.static_shared_bytes = number_before(line, " bytes smem");
      all.push_back(limits);
    }
  }
  return all;
}

}  // namespace lockstep
