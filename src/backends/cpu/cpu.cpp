// The queue of the CPU backend is empty at all times: each op is done when its call returns.
#include "backends/cpu/cpu.h"

#include <algorithm>
#include <chrono>
#include <numeric>

#include "backends/cpu/ops/ops.h"
#include "backends/cpu/ops/sample.h"
#include "backends/cpu/simd/simd.h"
#include "backends/cpu/weights/matrix.h"
#include "base/error.h"
#include "base/workers.h"
#include "checkpoint/file_cache.h"

namespace lockstep {
namespace {

double seconds_taken(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void cpu_sample_rows(Context& work, const Sampling& sampling, RowsView logits) {
  if (work.reserving) return;
  work.pool.run(logits.count, int64_t{8} * logits.width,
                [&](int row, int /*thread*/) { cpu_sample(sampling, logits, row); });
}

// Sets a flag for as long as it lives.
class RaisedFlag {
 public:
  explicit RaisedFlag(bool& flag) : flag_(flag) { flag_ = true; }
  RaisedFlag(const RaisedFlag&) = delete;
  RaisedFlag& operator=(const RaisedFlag&) = delete;
  ~RaisedFlag() { flag_ = false; }

 private:
  bool& flag_;
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(int threads) : work_(threads) {}

  [[nodiscard]] DeviceInfo info() const override {
    const int threads = work_.pool.threads();
    std::string name =
        fmt::format("{}, {}, {} thread{}", processor_name(), simd().target, threads, threads == 1 ? "" : "s");
    return {"cpu", std::move(name), simd().target, total_host_bytes(), available_host_bytes(), true};
  }

  Buffer allocate(size_t size_bytes) override { return allocate_host(size_bytes); }
  Buffer allocate_staging(size_t size_bytes) override { return allocate_host(size_bytes); }

  void upload(void* device, const void* host, size_t size_bytes) override { copy(device, host, size_bytes); }
  void download(void* host, const void* device, size_t size_bytes) override { copy(host, device, size_bytes); }
  void copy(void* to, const void* from, size_t size_bytes) override {
    if (!work_.reserving && size_bytes > 0) memmove(to, from, size_bytes);
  }
  void wait() override {}

  MatrixPtr load(std::span<const MatrixSource> parts, MatrixLayout layout) override {
    return CpuMatrix::load(work_.pool, weights_, parts, layout.experts);
  }
  MatrixPtr make_subset(const Matrix& full, int rows, Fidelity /*fidelity*/) override {
    return CpuMatrix::of(full).zeros_like(weights_, rows);
  }
  void fill_subset(Matrix& subset, const Matrix& full, int first, const int32_t* rows, int count) override {
    if (work_.reserving) return;
    for (int at = 0; at < count; ++at)
      static_cast<CpuMatrix&>(subset).copy_row(first + at, CpuMatrix::of(full), rows[at]);
  }

  [[nodiscard]] LayerBytes layer_bytes(const DeltaNet& layer) const override { return cpu_layer_bytes(layer); }
  [[nodiscard]] LayerBytes layer_bytes(const Attention& layer) const override { return cpu_layer_bytes(layer); }
  [[nodiscard]] LayerBytes layer_bytes(const Ngram& layer) const override { return cpu_layer_bytes(layer); }

  size_t reserve_scratch(const std::function<void()>& largest) override {
    const RaisedFlag reserving(work_.reserving);
    largest();
    return work_.scratch_bytes();
  }

  void replay(uint64_t /*key*/, const std::function<void()>& work) override { work(); }
  void record(uint64_t /*key*/, const std::function<void()>& /*work*/) override {}

  std::vector<LaunchTime> profile(const std::function<void()>& work) override {
    const RaisedFlag profiling(profiling_);
    times_.clear();
    work();
    return times_;
  }

  [[nodiscard]] std::vector<std::string> kernel_names() const override {
    return {"embed",   "gather", "norm",     "linear", "mlp",    "experts", "hc_write",
            "hc_read", "ngram",  "deltanet", "attend", "sample", "accept",  "extend"};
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
      const double seconds = seconds_taken([&] { work_.pool.run(kPieces, kPieceWords, read_piece); });
      best = std::max(best, static_cast<double>(words.size() * sizeof(uint64_t)) / seconds);
    }
    return best;
  }

 protected:
  void do_embed(const Matrix& table, const Batch& batch, TokenField field, RowsView out) override {
    run("embed", cpu_embed, table, batch, field, out);
  }
  void do_gather(RowsView in, const int32_t* rows, int step, RowsView out) override {
    run("gather", cpu_gather, in, rows, step, out);
  }
  void do_norm(const Norm& norm, RowsView residual, RowsView pending, RowsView out) override {
    run("norm", cpu_norm, norm, residual, pending, out);
  }
  void do_linear(const Matrix& matrix, RowsView in, RowsView out) override {
    run("linear", cpu_linear, matrix, in, out);
  }
  void do_mlp(const Mlp& mlp, RowsView in, RowsView out) override { run("mlp", cpu_mlp, mlp, in, out); }
  void do_experts(const Experts& experts, const Batch& batch, RowsView in, RowsView out) override {
    run("experts", cpu_experts, experts, batch, in, out);
  }
  void do_hc_write(const Residuals& streams) override { run("hc_write", cpu_hc_write, streams); }
  void do_hc_read(const HyperConnection& connection, const Residuals& streams, RowsView out) override {
    run("hc_read", cpu_hc_read, connection, streams, out);
  }
  void do_ngram(const Ngram& layer, const Batch& batch, RowsView projected, RowsView streams) override {
    run("ngram", cpu_ngram, layer, batch, projected, streams);
  }
  void do_deltanet(const DeltaNet& layer, const Batch& batch, RowsView projected, RowsView out) override {
    run("deltanet", cpu_deltanet, layer, batch, projected, out);
  }
  void do_attend(const Attention& layer, const Batch& batch, RowsView projected, RowsView out) override {
    run("attend", cpu_attend, layer, batch, projected, out);
  }
  void do_sample(const Sampling& sampling, RowsView logits) override {
    run("sample", cpu_sample_rows, sampling, logits);
  }
  void do_accept(const Batch& batch, const Drawn* drawn, const Chain& chain) override {
    run("accept", cpu_accept, batch, drawn, chain);
  }
  void do_extend(const Drawn* drawn, const Chain& chain) override { run("extend", cpu_extend, drawn, chain); }

 private:
  template <typename Op, typename... Arguments>
  void run(const char* name, Op op, const Arguments&... arguments) {
    work_.begin_op();
    const auto call = [&] { op(work_, arguments...); };
    if (profiling_) {
      note_time(name, seconds_taken(call));
    } else {
      call();
    }
  }

  void note_time(const char* name, double seconds) {
    times_.push_back({name, name, static_cast<int>(times_.size()), seconds * 1e6});
  }

  Context work_;
  WeightArena weights_;
  bool profiling_ = false;
  std::vector<LaunchTime> times_;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(int threads) {
  return std::make_unique<CpuBackend>(threads > 0 ? threads : usable_cores());
}

}  // namespace lockstep
