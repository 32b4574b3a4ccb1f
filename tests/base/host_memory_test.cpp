#include "base/host_memory.h"

#include <gtest/gtest.h>

#include <fstream>

#include "checkpoint/scratch_folder.h"

namespace lockstep {
namespace {

HostMemory memory_with(std::initializer_list<std::pair<const char*, const char*>> files) {
  const ScratchFolder root;
  std::filesystem::create_directories(root.path / "proc");
  std::ofstream(root.path / "proc/meminfo") << "MemTotal:  1000 kB\nMemAvailable:  800 kB\n";
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories((root.path / name).parent_path());
    std::ofstream(root.path / name) << text;
  }
  return host_memory(root.path);
}

TEST(HostMemory, IsTheKernelsWithoutALimit) {
  const HostMemory memory = memory_with({{"proc/self/cgroup", "0::/\n"}, {"sys/fs/cgroup/memory.max", "max\n"}});
  EXPECT_EQ(memory.total_bytes, 1024000);
  EXPECT_EQ(memory.available_bytes, 819200);
}

TEST(HostMemory, KeepsToTheTightestGroupAboveTheProcess) {
  const HostMemory memory =
      memory_with({{"proc/self/cgroup", "0::/system.slice/lockstep.service\n"},
                   {"sys/fs/cgroup/system.slice/memory.max", "500000\n"},
                   {"sys/fs/cgroup/system.slice/memory.stat", "anon 300000\nfile 9\nshmem 50000\n"},
                   {"sys/fs/cgroup/system.slice/lockstep.service/memory.max", "400000\n"}});
  EXPECT_EQ(memory.total_bytes, 400000);
  EXPECT_EQ(memory.available_bytes, 150000);
}

TEST(HostMemory, KnowsTheOlderKindOfGroup) {
  const HostMemory memory = memory_with({{"proc/self/cgroup", "4:memory:/job\n0::/\n"},
                                         {"sys/fs/cgroup/memory/job/memory.limit_in_bytes", "500000\n"},
                                         {"sys/fs/cgroup/memory/job/memory.stat", "total_rss 100000\n"}});
  EXPECT_EQ(memory.available_bytes, 400000);
}

}  // namespace
}  // namespace lockstep
