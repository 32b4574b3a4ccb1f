#pragma once

#include <cstddef>
#include <filesystem>

namespace lockstep {

struct HostMemory {
  size_t total_bytes = 0;
  size_t available_bytes = 0;  // with the file cache, which gives way when asked
};

// Within the limits of the process's control group and of those above it. `root` holds proc and sys.
HostMemory host_memory(const std::filesystem::path& root = "/");

}  // namespace lockstep
