// table_bench FOLDER [GIB]: writes an NVFP4 n-gram table of Flash Next's shape into the new FOLDER, times gathers of
// random rows from it, cold and warm, and removes it.
#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <random>

#include "base/error.h"
#include "base/host_memory.h"
#include "checkpoint/file_cache.h"
#include "checkpoint/formats/safetensors.h"
#include "checkpoint/quantize/writer.h"
#include "checkpoint/synthetic/synthetic_tensors.h"
#include "checkpoint/table_reader.h"

namespace lockstep {
namespace {

constexpr int kWidth = 160;
constexpr int kRowBytes = kWidth / 2 + kWidth / 16;
constexpr int kRowsPerToken = 16;
constexpr int kShards = 16;

enum class Way { kFaults, kCold, kWarm };

void write_table(const std::filesystem::path& folder, double gib) {
  CheckpointContents contents{.config = "{}", .tokenizer = "{}"};
  RecipeWriter recipes(contents.tensors);
  for (int shard = 0; shard < kShards; ++shard) {
    recipes.nvfp4(fmt::format("table.shard_{}", shard), static_cast<int>(gib * 0x1p30 / kRowBytes / kShards), kWidth,
                  false);
  }
  recipes.nvfp4_global_scale("table", 1);
  write_checkpoint(contents, folder);
}

void evict(const std::filesystem::path& folder) {
  for (const std::string& shard : indexed_shards(folder / kShardIndexFile)) {
    const int descriptor = open((folder / shard).c_str(), O_RDONLY | O_CLOEXEC);
    posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED);
    close(descriptor);
  }
}

double mib_read() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return static_cast<double>(usage.ru_inblock) * 512 / 0x1p20;
}

template <typename Work>
double milliseconds_of(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
}

// Prints the median time of a gather, and the mean of what it read.
void time_gathers(const HostTable& table, TableReader& reader, Way way, int tokens, int repeats) {
  std::mt19937_64 random(tokens);
  std::vector<int64_t> rows(static_cast<size_t>(tokens) * kRowsPerToken);
  std::vector<Bf16> out(rows.size() * kWidth);
  std::vector<double> times;
  const double mib_before = mib_read();
  for (int repeat = 0; repeat < repeats; ++repeat) {
    for (int64_t& row : rows) row = static_cast<int64_t>(random() % table.rows());
    times.push_back(milliseconds_of([&] {
      if (way != Way::kFaults) return reader.gather(rows, out.data());
      for (size_t i = 0; i < rows.size(); ++i) table.decode(table.locate(rows[i]), &out[i * kWidth]);
    }));
  }
  std::ranges::sort(times);
  const char* name = way == Way::kFaults ? "cold, fault by fault" : way == Way::kCold ? "cold" : "warm";
  fmt::print("{:<22}{:>6}{:>12.3f}{:>10.2f}\n", name, tokens, times[times.size() / 2],
             (mib_read() - mib_before) / repeats);
}

void time_way(const std::filesystem::path& folder, Way way, std::initializer_list<int> sizes) {
  evict(folder);
  TensorStore tensors = open_safetensors(folder);
  HostTable table(tensors, "table", kWidth);
  table.open(tensors);
  TableReader reader(table);
  if (way == Way::kWarm) {
    const double milliseconds = milliseconds_of(
        [&] { warm_in_background(ranges_to_warm(table.ranges(), host_memory().available_bytes)).join(); });
    fmt::print("warming took {:.1f} s\n", milliseconds / 1000);
  }
  // Cold, few enough that the table stays so.
  const int tokens_in_all = way == Way::kWarm ? 65536 : 768;
  for (const int tokens : sizes) time_gathers(table, reader, way, tokens, ceil_div(tokens_in_all, tokens));
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) try {
  using lockstep::Way;
  if (argc < 2 || argc > 3) lockstep::fail("usage: table_bench FOLDER [GIB]");
  const std::filesystem::path folder = argv[1];
  lockstep::write_table(folder, argc > 2 ? std::stod(argv[2]) : 4);
  fmt::print("{:<22}{:>6}{:>12}{:>10}\n", "", "tokens", "ms", "MiB read");
  for (const int tokens : {4, 256, 8192}) {
    for (const Way way : {Way::kFaults, Way::kCold}) lockstep::time_way(folder, way, {tokens});
  }
  lockstep::time_way(folder, Way::kWarm, {4, 256, 8192});
  std::filesystem::remove_all(folder);
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "error: {}\n", error.what());
  return 1;
}
