// The queue of the CPU backend is empty at all times: each op is done when its call returns.
#include "backends/cpu/cpu.h"

#include <algorithm>
#include <chrono>
#include <numeric>
#include <optional>
#include <utility>

#include "backends/cpu/ops/ops.h"
#include "backends/cpu/simd/simd.h"
#include "backends/cpu/weights/matrix.h"
#include "base/error.h"
#include "base/host_memory.h"
#include "base/workers.h"

namespace lockstep {
namespace {

// Nothing is recorded, other programs keep a quarter of the memory, and a pass is as wide as the caches like.
constexpr DeviceTraits kCpuTraits{.records_passes = false,
                                  .prompt_rows = 256,
                                  .least_paced_rows = 32,
                                  .timed_context = 16,
                                  .headroom_bytes = 0,
                                  .recording_bytes = 0,
                                  .headroom_share = 0.25,
                                  .cache_share = 0.25,
                                  .most_cache_bytes = size_t{4} << 30,
                                  .loading_bytes = 0,
                                  .loading_share = 0};

double seconds_taken(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(int threads) : work(threads) {}

  [[nodiscard]] DeviceInfo info() const override {
    const int threads = work.pool.threads();
    std::string name =
        fmt::format("{}, {}, {} thread{}", processor_name(), simd().target, threads, threads == 1 ? "" : "s");
    return {"cpu", std::move(name), simd().target, host_memory().total_bytes, host_memory().available_bytes,
            true,  false,           kCpuTraits};
  }

  Buffer allocate(size_t size_bytes) override { return allocate_host(size_bytes); }
  Buffer allocate_staging(size_t size_bytes) override { return allocate_host(size_bytes); }

  void upload(void* device, const void* host, size_t size_bytes) override { copy(device, host, size_bytes); }
  void download(void* host, const void* device, size_t size_bytes) override { copy(host, device, size_bytes); }
  void copy(void* to, const void* from, size_t size_bytes) override {
    if (!work.reserving && size_bytes > 0) memmove(to, from, size_bytes);
  }
  void wait() override {}

  std::vector<LaunchTime> profile(const std::function<void()>& ops) override {
    std::vector<LaunchTime> times;
    const Restoring profiling(timeline, &times);
    ops();
    return times;
  }

  double measure_bandwidth() override {
    constexpr size_t kPieceWords = size_t{1} << 17;
    constexpr int kPieces = 512;  // 512 MiB in all, which no cache holds
    const std::vector<uint64_t> words(kPieces * kPieceWords, 1);
    std::atomic<uint64_t> total = 0;
    const auto read_piece = [&](int piece, int /*thread*/) {
      const uint64_t* first = words.data() + piece * kPieceWords;
      total += std::accumulate(first, first + kPieceWords, uint64_t{0});
    };
    double best = 0;
    for (int attempt = 0; attempt < 3; ++attempt) {
      const double seconds = seconds_taken([&] { work.pool.run(kPieces, kPieceWords, read_piece); });
      best = std::max(best, static_cast<double>(words.size() * sizeof(uint64_t)) / seconds);
    }
    return best;
  }

  Context work;
  std::vector<LaunchTime>* timeline = nullptr;  // while it profiles
};

class CpuOutline final : public Matrix {
 public:
  CpuOutline(int outputs, int inputs, size_t size_bytes) : Matrix(outputs, inputs), size_bytes_(size_bytes) {}
  [[nodiscard]] size_t size_bytes() const override { return size_bytes_; }

 private:
  size_t size_bytes_;
};

class CpuWeights final : public WeightStore {
 public:
  explicit CpuWeights(Context& work) : work_(work) {}

  MatrixPtr load(std::span<const MatrixSource> parts, MatrixLayout layout) override {
    return CpuMatrix::load(work_.pool, arena_, parts, layout.experts);
  }
  Buffer load(std::span<const float> values) override {
    Buffer buffer = allocate_host(values.size_bytes());
    std::ranges::copy(values, buffer.data<float>());
    return buffer;
  }
  [[nodiscard]] MatrixPtr outline(std::span<const MatrixSource> parts, MatrixLayout layout) const override {
    int64_t rows = 0;
    for (const MatrixSource& part : parts) rows += part.rows;
    return std::make_unique<CpuOutline>(rows / std::max(layout.experts, 1), parts.front().columns,
                                        CpuMatrix::bytes_for(parts));
  }

  MatrixPtr make_subset(const Matrix& full, int rows, Fidelity /*fidelity*/, RunKind kind) override {
    if (kind == RunKind::kReal) return CpuMatrix::of(full).zeros_like(arena_, rows);
    const size_t panel_bytes = full.size_bytes() / ceil_div(full.outputs(), kPanelRows);
    return std::make_unique<CpuOutline>(rows, full.inputs(), ceil_div(rows, kPanelRows) * panel_bytes);
  }
  void fill_subset(Matrix& subset, const Matrix& full, int first, const int32_t* rows, int count) override {
    for (int at = 0; at < count; ++at)
      static_cast<CpuMatrix&>(subset).copy_row(first + at, CpuMatrix::of(full), rows[at]);
  }

 private:
  Context& work_;
  WeightArena arena_;
};

class CpuOps final : public Ops {
 public:
  explicit CpuOps(CpuDevice& device) : device_(device) {}

  [[nodiscard]] LayerBytes layer_bytes(const DeltaNet& layer) const override { return cpu_layer_bytes(layer); }
  [[nodiscard]] LayerBytes layer_bytes(const Attention& layer) const override { return cpu_layer_bytes(layer); }
  [[nodiscard]] LayerBytes layer_bytes(const Ngram& layer) const override { return cpu_layer_bytes(layer); }

  size_t reserve_scratch(const std::function<void()>& largest, RunKind kind) override {
    return device_.work.reserve_scratch(largest, kind);
  }

  [[nodiscard]] std::vector<std::string> kernel_names() const override {
    return []<typename... Calls>(std::variant<Calls...>* /*op*/) {
      return std::vector<std::string>{Calls::kName...};
    }(static_cast<Op*>(nullptr));
  }

 private:
  void queue(const Op& call) override {
    device_.work.begin_op();
    const auto compute = [&] { std::visit([&](const auto& own) { cpu_run(device_.work, own); }, call); };
    std::vector<LaunchTime>* times = device_.timeline;
    if (times == nullptr) return compute();
    times->push_back({name_of(call), name_of(call), static_cast<int>(times->size()), 1e6 * seconds_taken(compute)});
  }

  CpuDevice& device_;
};

struct CpuParts {
  explicit CpuParts(int threads) : device(threads) {}

  CpuDevice device;
  CpuWeights weights{device.work};
  CpuOps ops{device};
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(int threads) {
  const auto parts = std::make_shared<CpuParts>(threads > 0 ? threads : usable_cores());
  return std::make_unique<Backend>(Backend{parts->device, parts->weights, parts->ops, parts});
}

}  // namespace lockstep
