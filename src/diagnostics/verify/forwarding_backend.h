#pragma once

#include <string_view>

#include "ops/backend.h"

namespace lockstep {

// Passes everything on to another backend, so that a check can watch or spoil what ops write. It records nothing:
// every op of every pass comes through it.
class ForwardingBackend : public Backend {
 public:
  explicit ForwardingBackend(Backend& inner) : inner_(inner) {}

  [[nodiscard]] DeviceInfo info() const override { return inner_.info(); }
  Buffer allocate(size_t size_bytes) override { return inner_.allocate(size_bytes); }
  Buffer allocate_staging(size_t size_bytes) override { return inner_.allocate_staging(size_bytes); }
  void upload(void* device, const void* host, size_t size_bytes) override { inner_.upload(device, host, size_bytes); }
  void download(void* host, const void* device, size_t size_bytes) override {
    inner_.download(host, device, size_bytes);
  }
  void copy(void* to, const void* from, size_t size_bytes) override { inner_.copy(to, from, size_bytes); }
  void wait() override { inner_.wait(); }
  Buffer load(std::span<const float> values) override { return inner_.load(values); }
  MatrixPtr load(std::span<const MatrixSource> parts, MatrixLayout layout) override {
    return inner_.load(parts, layout);
  }
  void load_together(const std::function<void()>& loads) override { inner_.load_together(loads); }
  void read_ahead(const ByteSource& codes) override { inner_.read_ahead(codes); }
  MatrixPtr make_subset(const Matrix& full, int rows, Fidelity fidelity) override {
    return inner_.make_subset(full, rows, fidelity);
  }
  void fill_subset(Matrix& subset, const Matrix& full, int first, const int32_t* rows, int count) override {
    inner_.fill_subset(subset, full, first, rows, count);
  }
  [[nodiscard]] LayerBytes layer_bytes(const DeltaNet& layer) const override { return inner_.layer_bytes(layer); }
  [[nodiscard]] LayerBytes layer_bytes(const Attention& layer) const override { return inner_.layer_bytes(layer); }
  [[nodiscard]] LayerBytes layer_bytes(const Ngram& layer) const override { return inner_.layer_bytes(layer); }
  size_t reserve_scratch(const std::function<void()>& largest) override {
    runs_ops_ = false;
    const size_t bytes = inner_.reserve_scratch(largest);
    runs_ops_ = true;
    return bytes;
  }
  void replay(uint64_t /*key*/, const std::function<void()>& work) override { work(); }
  void record(uint64_t /*key*/, const std::function<void()>& /*work*/) override {}
  std::vector<LaunchTime> profile(const std::function<void()>& work) override { return inner_.profile(work); }
  [[nodiscard]] std::vector<std::string> kernel_names() const override { return inner_.kernel_names(); }
  double measure_bandwidth() override { return inner_.measure_bandwidth(); }
  void enter_layer(int layer) override {
    layer_ = layer;
    inner_.enter_layer(layer);
  }

  // Waits for what is queued.
  template <typename T>
  std::vector<T> fetch(const T* device, size_t count) {
    std::vector<T> values(count);
    inner_.download(values.data(), device, count * sizeof(T));
    inner_.wait();
    return values;
  }
  // A hash of each row's bits. It waits too.
  std::vector<uint64_t> hash_rows(RowsView rows);

 protected:
  // Each is called once its op is queued.
  virtual void after_op(std::string_view /*op*/, RowsView /*out*/) {}
  virtual void after_sample(const Sampling& /*sampling*/, RowsView /*logits*/) {}
  virtual void after_accept(const Chain& /*chain*/) {}

  [[nodiscard]] int layer() const { return layer_; }

  void do_embed(const Matrix& table, const Batch& batch, TokenField field, RowsView out) override;
  void do_gather(RowsView in, const int32_t* rows, int step, RowsView out) override;
  void do_norm(const Norm& norm, RowsView residual, RowsView pending, RowsView out) override;
  void do_linear(const Matrix& matrix, RowsView in, RowsView out) override;
  void do_mlp(const Mlp& mlp, RowsView in, RowsView out) override;
  void do_experts(const Experts& experts, const Batch& batch, RowsView in, RowsView out) override;
  void do_hc_write(const Residuals& streams) override;
  void do_hc_read(const HyperConnection& connection, const Residuals& streams, RowsView out) override;
  void do_ngram(const Ngram& layer, const Batch& batch, RowsView projected, RowsView streams) override;
  void do_deltanet(const DeltaNet& layer, const Batch& batch, RowsView projected, RowsView out) override;
  void do_attend(const Attention& layer, const Batch& batch, RowsView projected, RowsView out) override;
  void do_sample(const Sampling& sampling, RowsView logits) override;
  void do_accept(const Batch& batch, const Drawn* drawn, const Chain& chain) override;
  void do_extend(const Drawn* drawn, const Chain& chain) override;

 private:
  void wrote(std::string_view op, RowsView out);

  Backend& inner_;
  bool runs_ops_ = true;
  int layer_ = 0;
};

}  // namespace lockstep
