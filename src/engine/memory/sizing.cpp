#include "engine/memory/sizing.h"

#include <algorithm>

#include "checkpoint/files.h"
#include "engine/memory/memory_plan.h"
#include "ops/gpu_scratch.h"

namespace lockstep {
namespace {

constexpr size_t kGpuLeastSpanKeys = 128;  // that share a partial sum

class SizedSubset : public Matrix {
 public:
  SizedSubset(int rows, int columns, size_t row_bytes) : Matrix(rows, columns), row_bytes_(row_bytes) {}
  [[nodiscard]] size_t size_bytes() const override { return row_bytes_ * outputs(); }

 private:
  size_t row_bytes_;
};

// Runs nothing. It notes the most that any op holds between its steps: fp32 on the host, mostly bf16 on a GPU.
class SizingBackend final : public Backend {
 public:
  explicit SizingBackend(DeviceInfo device)
      : device_(std::move(device)), value_bytes_(device_.is_host ? sizeof(float) : sizeof(Bf16)) {}

  [[nodiscard]] DeviceInfo info() const override { return device_; }

  // Addresses that are never touched, and so cost nothing.
  Buffer allocate(size_t size_bytes) override {
    const Mapping memory = map_memory(size_bytes);
    return {memory.data.get(), size_bytes, [memory](void* /*data*/) {}};
  }
  Buffer allocate_staging(size_t size_bytes) override { return allocate(size_bytes); }

  MatrixPtr make_subset(const Matrix& full, int rows, Fidelity fidelity) override {
    size_t row_bytes = full.size_bytes() / full.outputs();
    if (!device_.is_host && fidelity == Fidelity::kCoarse && row_bytes >= full.inputs() * sizeof(Bf16)) {
      row_bytes = full.inputs() + full.inputs() / 32;  // MXFP8
    }
    return std::make_unique<SizedSubset>(rows, full.inputs(), row_bytes);
  }

  size_t reserve_scratch(const std::function<void()>& largest) override {
    largest();
    if (device_.is_host) return peak_bytes_;
    return kGpuLeastScratchBytes + (peak_bytes_ > kGpuLeastScratchBytes ? peak_bytes_ : 0);
  }
  void replay(uint64_t /*key*/, const std::function<void()>& work) override { work(); }

  void upload(void*, const void*, size_t) override {}
  void download(void*, const void*, size_t) override {}
  void copy(void*, const void*, size_t) override {}
  void wait() override {}
  MatrixPtr load(std::span<const MatrixSource>, MatrixLayout) override { return nullptr; }
  void fill_subset(Matrix&, const Matrix&, int, const int32_t*, int) override {}
  [[nodiscard]] LayerBytes layer_bytes(const DeltaNet&) const override { return {}; }
  [[nodiscard]] LayerBytes layer_bytes(const Attention&) const override { return {}; }
  [[nodiscard]] LayerBytes layer_bytes(const Ngram&) const override { return {}; }
  void record(uint64_t, const std::function<void()>&) override {}
  std::vector<LaunchTime> profile(const std::function<void()>&) override { return {}; }
  [[nodiscard]] std::vector<std::string> kernel_names() const override { return {}; }
  double measure_bandwidth() override { return 0; }

 private:
  void hold(int rows, size_t row_bytes, size_t more_bytes = 0) {
    peak_bytes_ = std::max(peak_bytes_, rows * row_bytes + more_bytes);
  }

  // On the host, gate and up are both kept; a GPU multiplies them as it goes.
  [[nodiscard]] size_t mlp_row_bytes(const Mlp& mlp) const {
    if (!mlp.down) return 0;
    return value_bytes_ * (device_.is_host ? mlp.gate_up->outputs() : mlp.down->inputs()) +
           sizeof(Bf16) * mlp.down->outputs();
  }

  void do_linear(const Matrix& /*matrix*/, RowsView in, RowsView /*out*/) override {
    hold(in.count, value_bytes_ * in.width);
  }
  void do_mlp(const Mlp& mlp, RowsView in, RowsView /*out*/) override { hold(in.count, mlp_row_bytes(mlp)); }

  void do_experts(const Experts& experts, const Batch& /*batch*/, RowsView in, RowsView /*out*/) override {
    hold(in.count, experts.chosen * mlp_row_bytes(experts.routed) + mlp_row_bytes(experts.shared) +
                       experts.count * (sizeof(float) + sizeof(int32_t)));
  }

  void do_hc_read(const HyperConnection& /*connection*/, const Residuals& streams, RowsView out) override {
    hold(out.count, 2 * value_bytes_ * streams.values.width);
  }

  void do_ngram(const Ngram& /*layer*/, const Batch& /*batch*/, RowsView /*projected*/, RowsView streams) override {
    hold(streams.count, (value_bytes_ + sizeof(Bf16)) * streams.width);
  }

  void do_deltanet(const DeltaNet& /*layer*/, const Batch& /*batch*/, RowsView projected, RowsView /*out*/) override {
    hold(projected.count, sizeof(float) * projected.width);
  }

  void do_attend(const Attention& layer, const Batch& batch, RowsView projected, RowsView out) override {
    const bool indexed = layer.index_heads > 0;
    const size_t chosen_bytes = indexed ? sizeof(int32_t) * (layer.index_budget / layer.index_block) : 0;
    if (device_.is_host) return hold(projected.count, chosen_bytes);
    const size_t capacity = size_t{kPageTokens} * batch.memory.pages_per_lane;
    const size_t blocks = indexed ? capacity / layer.index_block : 0;
    const size_t spans = (indexed ? std::min<size_t>(capacity, layer.index_budget) : capacity) / kGpuLeastSpanKeys + 1;
    const size_t partial_bytes = std::min(kGpuPartialBytes, sizeof(float) * spans * out.width * projected.count);
    const size_t score_bytes = std::min(kGpuScoreBytes, sizeof(float) * blocks * projected.count);
    hold(projected.count, chosen_bytes + sizeof(Bf16) * (out.width + layer.index_heads * layer.index_width),
         score_bytes + partial_bytes);
  }

  void do_embed(const Matrix&, const Batch&, TokenField, RowsView) override {}
  void do_gather(RowsView, const int32_t*, int, RowsView) override {}
  void do_norm(const Norm&, RowsView, RowsView, RowsView) override {}
  void do_hc_write(const Residuals&) override {}
  void do_sample(const Sampling&, RowsView) override {}
  void do_accept(const Batch&, const Drawn*, const Chain&) override {}
  void do_extend(const Drawn*, const Chain&) override {}

  DeviceInfo device_;
  size_t value_bytes_;
  size_t peak_bytes_ = 0;
};

}  // namespace

size_t estimate_round_bytes(Model& model, const EngineOptions& options, const DeviceInfo& device,
                            const RoundLimits& limits) {
  SizingBackend ops(device);
  DraftVocabulary vocabulary(ops, model.lm_head(), draft_low_ids(model, options), options.added_tokens);
  return Round(ops, model, vocabulary, limits, {}).size_bytes() + vocabulary.size_bytes();
}

}  // namespace lockstep
