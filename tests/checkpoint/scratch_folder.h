#pragma once

#include <unistd.h>

#include <filesystem>
#include <string>

namespace lockstep {

// Under /var/tmp, since /tmp is often held in memory and the table's tests need a disk.
struct ScratchFolder {
  ScratchFolder() { std::filesystem::create_directories(path); }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }

  std::filesystem::path path = "/var/tmp/lockstep-test-" + std::to_string(getpid());
};

}  // namespace lockstep
