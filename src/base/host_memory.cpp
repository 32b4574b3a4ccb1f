#include "base/host_memory.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <string>
#include <string_view>

namespace lockstep {
namespace {

// The number after `key` on the first line that starts with it. 0 if there is none, or if it says "max".
size_t kernel_number(const std::filesystem::path& path, std::string_view key = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(key)) return std::strtoull(line.c_str() + key.size(), nullptr, 10);
  }
  return 0;
}

// The two versions of control groups, by their marks in /proc/self/cgroup.
struct GroupFiles {
  std::string_view mark;
  const char* mount;
  const char* limit;
  const char* held;
  const char* shared;
};
constexpr GroupFiles kGroupFiles[] = {
    {"::/", "sys/fs/cgroup", "memory.max", "anon ", "shmem "},
    {":memory:/", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss ", "total_shmem "}};

void keep_to_group(HostMemory& memory, const std::filesystem::path& folder, const GroupFiles& files) {
  const size_t limit = kernel_number(folder / files.limit);
  if (limit == 0) return;
  const size_t held =
      kernel_number(folder / "memory.stat", files.held) + kernel_number(folder / "memory.stat", files.shared);
  memory.total_bytes = std::min(memory.total_bytes, limit);
  memory.available_bytes = std::min(memory.available_bytes, limit - std::min(limit, held));
}

}  // namespace

HostMemory host_memory(const std::filesystem::path& root) {
  HostMemory memory{kernel_number(root / "proc/meminfo", "MemTotal:") * 1024,
                    kernel_number(root / "proc/meminfo", "MemAvailable:") * 1024};
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    for (const GroupFiles& files : kGroupFiles) {
      const size_t at = line.find(files.mark);
      if (at == std::string::npos) continue;
      std::filesystem::path folder = root / files.mount;
      keep_to_group(memory, folder, files);
      for (const auto& name : std::filesystem::path(line.substr(at + files.mark.size())))
        keep_to_group(memory, folder /= name, files);
    }
  }
  return memory;
}

}  // namespace lockstep
