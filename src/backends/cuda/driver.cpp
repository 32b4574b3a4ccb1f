#include "backends/cuda/driver.h"

#include <dlfcn.h>
#include <fmt/core.h>

#include <array>
#include <cstdlib>
#include <fstream>
#include <sstream>

#ifndef LOCKSTEP_CUDA_RELEASE
#define LOCKSTEP_CUDA_RELEASE 0
#define LOCKSTEP_CUDA_TARGETS ""
#endif

namespace lockstep {
namespace {

constexpr int kOldestCapability = 80;
constexpr int kPtxCapability = 100;

std::string first_word_of(const std::filesystem::path& path) {
  std::string word;
  std::ifstream(path) >> word;
  return word;
}

bool shows_gpu(const std::filesystem::path& root) {
  std::error_code absent;
  for (const auto& device : std::filesystem::directory_iterator(root / "sys/bus/pci/devices", absent)) {
    const bool is_display = first_word_of(device.path() / "class").starts_with("0x03");
    if (is_display && first_word_of(device.path() / "vendor") == "0x10de") return true;
  }
  return std::filesystem::exists(root / "dev/nvidia0", absent);
}

// Whether the driver has the function, and it succeeds.
template <typename... Args>
bool call_driver(void* driver, const char* name, Args... args) {
  const auto function = reinterpret_cast<int (*)(Args...)>(dlsym(driver, name));
  return function != nullptr && function(args...) == 0;
}

NvidiaGpu describe_gpu(void* driver, int ordinal) {
  constexpr int kMajorAttribute = 75;
  constexpr int kMinorAttribute = 76;
  std::array<char, 256> name{};
  int device = 0;
  int major = 0;
  int minor = 0;
  call_driver(driver, "cuDeviceGet", &device, ordinal);
  call_driver(driver, "cuDeviceGetName", name.data(), static_cast<int>(name.size() - 1), device);
  call_driver(driver, "cuDeviceGetAttribute", &major, kMajorAttribute, device);
  call_driver(driver, "cuDeviceGetAttribute", &minor, kMinorAttribute, device);
  return {name.data(), 10 * major + minor};
}

// As in cmake/cuda_toolkit.cmake.
int least_cuda_release(int capability) {
  if (capability == 100 || capability == 120) return 12080;
  if (capability == 101 || capability == 103 || capability == 121) return 12090;
  return capability == 88 || capability > 100 ? 13000 : 12000;
}

// Code runs on the later GPUs of its own major number, unless its target ends in an "a".
bool has_machine_code(const CudaBuild& build, int capability) {
  std::istringstream targets(build.targets);
  for (std::string target; targets >> target;) {
    const long number = std::strtol(target.c_str(), nullptr, 10);
    if (number == capability) return true;
    if (!target.ends_with('a') && number / 10 == capability / 10 && number < capability) return true;
  }
  return false;
}

std::string explain_for_gpu(const NvidiaSetup& setup, const CudaBuild& build, const std::string& runtime_reason) {
  const int capability = setup.gpus.front().capability;
  if (capability < kOldestCapability) return "it is too old. The kernels need sm_80 (Ampere) or later";
  const int least = least_cuda_release(capability);
  if (build.release == 0) {
    return fmt::format(
        "this build has no CUDA backend. Install NVIDIA's CUDA toolkit, {} or later, so that nvcc is on the path, in "
        "/usr/local/cuda or under CUDA_HOME, and build again",
        cuda_release_name(least));
  }
  const bool has_code = has_machine_code(build, capability);
  if (!has_code && !(build.targets.ends_with("PTX") && capability >= kPtxCapability)) {
    return fmt::format(
        "this build has no code for it, only for {}. Build again with LOCKSTEP_CUDA_ARCHITECTURES={}, which needs CUDA "
        "{} or later",
        build.targets, capability, cuda_release_name(least));
  }
  // Machine code runs on any driver of its major release. PTX needs a driver as new as the toolkit.
  if (setup.driver_cuda < (has_code ? build.release / 1000 * 1000 : build.release)) {
    return fmt::format(
        "its driver runs CUDA up to {0}, and this build is for {1}. Install a newer driver, or build with CUDA {0}",
        cuda_release_name(setup.driver_cuda), cuda_release_name(build.release));
  }
  return runtime_reason + ". See whether nvidia-smi works, and whether another process holds the GPU";
}

}  // namespace

std::string cuda_release_name(int release) { return fmt::format("{}.{}", release / 1000, release % 1000 / 10); }

NvidiaSetup find_nvidia_setup(const std::filesystem::path& root) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  NvidiaSetup setup{.has_hardware = shows_gpu(root),
                    .is_hidden = visible != nullptr && (*visible == '\0' || *visible == '-'),
                    .driver_version = first_word_of(root / "sys/module/nvidia/version")};
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);  // stays open: it starts threads
  if (driver == nullptr || !call_driver(driver, "cuDriverGetVersion", &setup.driver_cuda)) return setup;
  int count = 0;
  if (!call_driver(driver, "cuInit", 0U) || !call_driver(driver, "cuDeviceGetCount", &count)) return setup;
  for (int ordinal = 0; ordinal < count; ++ordinal) setup.gpus.push_back(describe_gpu(driver, ordinal));
  return setup;
}

CudaBuild this_cuda_build() { return {LOCKSTEP_CUDA_RELEASE, LOCKSTEP_CUDA_TARGETS}; }

std::string explain_unusable_gpu(const NvidiaSetup& setup, const CudaBuild& build, const std::string& runtime_reason) {
  if (!setup.gpus.empty()) {
    return fmt::format("the {} (sm_{}) cannot be used: {}", setup.gpus.front().name, setup.gpus.front().capability,
                       explain_for_gpu(setup, build, runtime_reason));
  }
  const char* cause =
      setup.driver_cuda == 0
          ? "its driver's library, libcuda.so.1, was not found. Install NVIDIA's driver, or start the container with "
            "--gpus all"
          : "its driver finds no GPU. See what nvidia-smi says, check CUDA_VISIBLE_DEVICES, and reboot if the driver "
            "was just updated";
  return fmt::format("this machine's NVIDIA GPU cannot be used: {}{}", cause,
                     build.release == 0 ? ". This build also lacks the CUDA backend, which needs nvcc" : "");
}

}  // namespace lockstep
