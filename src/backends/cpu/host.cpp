#include "backends/cpu/host.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <string_view>

#include "base/error.h"

namespace lockstep {
namespace {

// What follows `key` and its separators on the first line that starts with it; empty if there is none.
std::string system_field(const char* path, std::string_view key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(key)) return line.substr(std::min(line.size(), line.find_first_not_of(" \t:", key.size())));
  }
  return {};
}

}  // namespace

std::string processor_name() {
  const std::string name = system_field("/proc/cpuinfo", "model name");
  return name.empty() ? "CPU" : name;
}

Buffer allocate_host(size_t size_bytes) {
  constexpr size_t kHugePageBytes = size_t{2} << 20;
  const bool large = size_bytes >= 4 * kHugePageBytes;
  void* data = nullptr;
  if (posix_memalign(&data, large ? kHugePageBytes : 256, std::max<size_t>(size_bytes, 1)) != 0) {
    fail("out of memory: cannot allocate {} bytes on the host", size_bytes);
  }
  if (large) madvise(data, size_bytes, MADV_HUGEPAGE);
  return {data, size_bytes, [](void* memory) { std::free(memory); }};
}

std::shared_ptr<std::byte> WeightArena::allocate(size_t size_bytes) {
  constexpr size_t kBlockBytes = size_t{64} << 20;  // what is never written costs nothing
  std::shared_ptr<Buffer> block = block_.lock();
  if (!block || used_bytes_ + size_bytes > block->size_bytes()) {
    block = std::make_shared<Buffer>(allocate_host(std::max(size_bytes, kBlockBytes)));
    block_ = block;
    used_bytes_ = 0;
  }
  std::byte* data = block->data() + used_bytes_;
  used_bytes_ += round_up<size_t>(size_bytes, 64);
  return {block, data};
}

}  // namespace lockstep
