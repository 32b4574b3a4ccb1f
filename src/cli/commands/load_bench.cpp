// `lockstep bench-load`: how fast a checkpoint loads, beside how fast its files can be read at all.
#include <sys/resource.h>

#include <algorithm>
#include <filesystem>

#include "backends/cuda/weights/load_times.h"
#include "base/error.h"
#include "base/progress.h"
#include "base/workers.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/formats/safetensors.h"
#include "checkpoint/quantize/writer.h"
#include "checkpoint/synthetic/synthetic.h"
#include "cli/loading.h"
#include "diagnostics/verify/replies.h"

namespace lockstep {
namespace {

using ShardPaths = std::vector<std::filesystem::path>;

template <typename Work>
double seconds_of(const Work& work) {
  double seconds = 0;
  add_time(seconds, work);
  return seconds;
}

ShardPaths shard_paths(const std::filesystem::path& folder) {
  if (!std::filesystem::exists(folder / kShardIndexFile)) return {folder / kSingleShardFile};
  ShardPaths paths;
  for (const std::string& shard : indexed_shards(folder / kShardIndexFile)) paths.push_back(folder / shard);
  return paths;
}

// Every core reads long stretches into a small buffer, and keeps nothing.
void read_plainly(const ShardPaths& shards) {
  constexpr size_t kStretchBytes = size_t{64} << 20;
  constexpr size_t kBufferBytes = size_t{4} << 20;
  std::vector<Mapping> files;
  std::vector<std::span<const std::byte>> stretches;
  for (const std::filesystem::path& shard : shards) {
    const Mapping& file = files.emplace_back(map_file(shard));
    for (size_t at = 0; at < file.size_bytes; at += kStretchBytes) {
      stretches.emplace_back(file.data.get() + at, std::min(kStretchBytes, file.size_bytes - at));
    }
  }
  for_each_on_all_cores(stretches.size(), [&](size_t index) {
    thread_local std::vector<std::byte> buffer(kBufferBytes);
    const std::span<const std::byte> stretch = stretches[index];
    for (size_t at = 0; at < stretch.size(); at += kBufferBytes) {
      copy_mapped(stretch.subspan(at, std::min(kBufferBytes, stretch.size() - at)), buffer.data());
    }
  });
}

// Returns the bytes of the n-gram table, which is mapped and not loaded.
size_t compare_rates(Backend& backend, const std::string& folder, bool cold) {
  const ShardPaths shards = shard_paths(folder);
  const auto prepare = [&] {
    if (cold) std::ranges::for_each(shards, drop_from_cache);
  };
  size_t file_bytes = 0;
  prepare();
  for (const std::filesystem::path& shard : shards) file_bytes += std::filesystem::file_size(shard);
  const double reading = seconds_of([&] { read_plainly(shards); });

  prepare();
  std::unique_ptr<Checkpoint> checkpoint;
  std::unique_ptr<Model> model;
  const double opening = seconds_of([&] { checkpoint = std::make_unique<Checkpoint>(folder); });
  const double loading = seconds_of([&] { model = load_model(*checkpoint, backend); });

  const size_t table_bytes = model->info().host_table_bytes;
  const double read_rate = static_cast<double>(file_bytes) / reading;
  const auto loaded_bytes = static_cast<double>(file_bytes - table_bytes);
  fmt::print("{:<6}{:>12}{:>9.3f}{:>11.2f}{:>9.3f}{:>9.3f}{:>11.2f}{:>10.0f}%{:>12.0f}%\n", cold ? "cold" : "warm",
             format_bytes(file_bytes), reading, read_rate / 1e9, opening, loading, loaded_bytes / loading / 1e9,
             100 * loaded_bytes / loading / read_rate, 100 * loaded_bytes / (opening + loading) / read_rate);
  if (backend.device.info().is_host) return table_bytes;
  const LoadTimes times = take_cuda_load_times(backend);
  fmt::print(
      "      a reader's seconds: reading {:.2f}, waiting for the GPU {:.2f}, queuing copies {:.2f}, idle {:.2f}\n",
      times.reading_seconds, times.waiting_seconds, times.calling_seconds,
      loading - times.reading_seconds - times.waiting_seconds - times.calling_seconds);
  return table_bytes;
}

// Bytes a second from pinned memory with nothing else to do: the best of several tries.
double link_rate(Backend& backend) {
  constexpr size_t kCopyBytes = size_t{64} << 20;
  constexpr int kCopies = 4;
  constexpr int kTries = 32;
  const Buffer from = backend.device.allocate_staging(kCopyBytes);
  const Buffer to = backend.device.allocate(kCopyBytes);
  const auto copy = [&] {
    for (int i = 0; i < kCopies; ++i) backend.device.upload(to.data(), from.data(), kCopyBytes);
    backend.device.wait();
  };
  double least_seconds = seconds_of(copy);
  for (int i = 1; i < kTries; ++i) least_seconds = std::min(least_seconds, seconds_of(copy));
  return kCopies * kCopyBytes / least_seconds;
}

// On the GPU the prompt is long enough to reach nearly every expert.
KeptReply score_a_prompt(Backend& backend, const std::string& name) {
  constexpr int kContext = 512;
  Checkpoint checkpoint(name);
  const std::unique_ptr<Model> model = load_model(checkpoint, backend);
  Engine engine(backend, *model, {.context = kContext, .parallel = 1, .prompt_cache_gib = 0, .warm_up = false});
  const int tokens = backend.device.info().is_host ? 8 : kContext - 64;
  KeptReply reply =
      run_alone(engine, {.prompt = random_tokens(tokens, model->info().vocabulary, 1), .score_prompt = true});
  if (reply.outcome.finish == Finish::kError) fail("{}: {}", name, reply.outcome.error);
  return reply;
}

size_t peak_resident_bytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return static_cast<size_t>(usage.ru_maxrss) * 1024;  // NOLINT(*-union-access): so the C library declares it
}

class BenchLoadCommand final : public Command {
 public:
  void declare(Options& options) override {
    options.required("FOLDER", folder_, "A checkpoint's folder");
    device_.declare(options);
    options.text("--write", synthetic_, "First write this synthetic model to FOLDER; last, compare the two's scores");
    options.example("lockstep bench-load /tmp/files --write synthetic:flash-next-fp4,layers=13");
  }

  int run() override {
    if (!synthetic_.empty() && !synthetic_.starts_with(kSyntheticPrefix)) {
      fail("--write: expected a name that starts with {}, found \"{}\"", kSyntheticPrefix, synthetic_);
    }
    const std::unique_ptr<Backend> backend = open_backend(device_);
    if (!synthetic_.empty()) {
      fmt::print("written in {:.1f} s\n", seconds_of([&] { write_checkpoint(make_synthetic(synthetic_), folder_); }));
    }
    if (!std::filesystem::is_directory(folder_)) fail("{}: no such folder", folder_);
    fmt::print("loading on {}\n", backend->device.info().name);
    if (!backend->device.info().is_host)
      fmt::print("pinned memory to the GPU: {:.2f} GB/s\n", link_rate(*backend) / 1e9);
    fmt::print("{:<6}{:>12}{:>9}{:>11}{:>9}{:>9}{:>11}{:>11}{:>13}\n", "cache", "files", "read s", "read GB/s",
               "open s", "load s", "load GB/s", "of read", "with open");
    compare_rates(*backend, folder_, true);
    read_plainly(shard_paths(folder_));
    const size_t table_bytes = compare_rates(*backend, folder_, false);
    fmt::print("peak host memory: {}, with what was resident of the mapped table's {}\n",
               format_bytes(peak_resident_bytes()), format_bytes(table_bytes));
    return synthetic_.empty() || scores_agree(*backend) ? 0 : 1;
  }

 private:
  bool scores_agree(Backend& backend) const {
    const KeptReply expected = score_a_prompt(backend, synthetic_);
    const bool equal = !first_difference(expected.prompt, score_a_prompt(backend, folder_).prompt);
    fmt::print("{} scores from the files: {}\n", expected.prompt.size(), equal ? "equal" : "DIFFER");
    return equal;
  }

  std::string folder_;
  std::string synthetic_;
  BackendFlags device_;
};

const CommandEntry kBenchLoadEntry("bench-load", "Time loading a checkpoint against just reading its files",
                                   make_command<BenchLoadCommand>);

}  // namespace
}  // namespace lockstep
