#include "diagnostics/doctor/machine_facts.h"

#include <fmt/core.h>
#include <gnu/libc-version.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <fstream>

#include "backends/cpu/cpu.h"
#include "backends/cuda/driver.h"
#include "base/host_memory.h"
#include "base/progress.h"

namespace lockstep {
namespace {

std::string distribution_name() {
  constexpr std::string_view kKey = "PRETTY_NAME=";
  std::ifstream release("/etc/os-release");
  for (std::string line; std::getline(release, line);) {
    std::erase(line, '"');
    if (line.starts_with(kKey)) return line.substr(kKey.size());
  }
  return "an unknown distribution";
}

std::string describe_system() {
  utsname kernel{};
  uname(&kernel);
  return fmt::format("{}, Linux {} on {}, glibc {}, pages of {} KiB", distribution_name(),
                     static_cast<const char*>(kernel.release), static_cast<const char*>(kernel.machine),
                     gnu_get_libc_version(), sysconf(_SC_PAGESIZE) / 1024);
}

std::string describe_build() {
  const CudaBuild cuda = this_cuda_build();
  return fmt::format(
      "compiler {}, {}", __VERSION__,
      cuda.release == 0 ? "no CUDA" : fmt::format("CUDA {} for {}", cuda_release_name(cuda.release), cuda.targets));
}

}  // namespace

std::vector<MachineFact> machine_facts() {
  std::vector<MachineFact> facts = {
      {"build", describe_build()},
      {"system", describe_system()},
      {"processor", make_cpu_backend(0)->device.info().name},
      {"memory", fmt::format("{}, of which {} is available", format_bytes(host_memory().total_bytes),
                             format_bytes(host_memory().available_bytes))}};
  const NvidiaSetup nvidia = find_nvidia_setup();
  for (const NvidiaGpu& gpu : nvidia.gpus)
    facts.push_back({"GPU", fmt::format("{} (sm_{})", gpu.name, gpu.capability)});
  if (nvidia.gpus.empty()) {
    const char* otherwise = nvidia.has_hardware ? "one of NVIDIA's, which no driver serves" : "none of NVIDIA's";
    facts.push_back({"GPU", nvidia.is_hidden ? "hidden by CUDA_VISIBLE_DEVICES" : otherwise});
  }
  if (nvidia.driver_cuda > 0) {
    facts.push_back(
        {"driver", fmt::format("{}{}for CUDA up to {}", nvidia.driver_version,
                               nvidia.driver_version.empty() ? "" : ", ", cuda_release_name(nvidia.driver_cuda))});
  }
  return facts;
}

}  // namespace lockstep
