// What a machine has of NVIDIA's, found without the CUDA runtime. So every build can say why a GPU is of no use to it.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace lockstep {

// Releases of CUDA are numbered as NVIDIA does: 12080 is 12.8.
std::string cuda_release_name(int release);

struct NvidiaGpu {
  std::string name;
  int capability = 0;  // such as 121
};

struct NvidiaSetup {
  bool has_hardware = false;   // the kernel shows a GPU, whether or not a driver serves it
  bool is_hidden = false;      // the user has hidden every GPU, by an empty or negative CUDA_VISIBLE_DEVICES
  int driver_cuda = 0;         // the latest release that the driver runs; 0 if there is no driver
  std::string driver_version;  // such as 580.95.05, if the kernel says
  std::vector<NvidiaGpu> gpus;

  [[nodiscard]] bool has_gpu() const { return !is_hidden && (has_hardware || !gpus.empty()); }
};

// /dev and /sys are looked for under `root`.
NvidiaSetup find_nvidia_setup(const std::filesystem::path& root = "/");

struct CudaBuild {
  int release = 0;      // of the toolkit; 0 in a build without it
  std::string targets;  // such as "86 90a 120 PTX"
};

CudaBuild this_cuda_build();

// Why `build` cannot use the GPU of `setup`, and what to do about it. `runtime_reason` is said where no more is known.
std::string explain_unusable_gpu(const NvidiaSetup& setup, const CudaBuild& build, const std::string& runtime_reason);

}  // namespace lockstep
