#pragma once

#include "ops/backend.h"

namespace lockstep {

// Passes every op on to another backend, so that a tool can watch, count, split or spoil them. Run models on
// `backend()`.
class OpWatcher : public Ops {
 public:
  explicit OpWatcher(const Backend& inner) : inner_(inner), backend_(inner.with(*this)) {}

  Backend& backend() { return backend_; }

  [[nodiscard]] LayerBytes layer_bytes(const DeltaNet& layer) const final { return inner_.ops.layer_bytes(layer); }
  [[nodiscard]] LayerBytes layer_bytes(const Attention& layer) const final { return inner_.ops.layer_bytes(layer); }
  [[nodiscard]] LayerBytes layer_bytes(const Ngram& layer) const final { return inner_.ops.layer_bytes(layer); }
  size_t reserve_scratch(const std::function<void()>& largest, RunKind kind) final;
  [[nodiscard]] std::vector<std::string> kernel_names() const final { return inner_.ops.kernel_names(); }
  [[nodiscard]] bool can_be_recorded() const override { return false; }
  void enter_layer(int layer) final { inner_.ops.enter_layer(layer_ = layer); }

 protected:
  void queue(const Op& call) override;
  // Called once an op that really runs is queued.
  virtual void after_op(const Op& /*call*/) {}

  [[nodiscard]] const Backend& inner() const { return inner_; }
  [[nodiscard]] int layer() const { return layer_; }
  [[nodiscard]] bool is_reserving() const { return reserving_; }
  // A hash of each row's bits. It waits for what is queued.
  [[nodiscard]] std::vector<uint64_t> hash_rows(RowsView rows) const;

 private:
  Backend inner_;
  Backend backend_;
  bool reserving_ = false;
  int layer_ = 0;
};

// The activations that an op writes last; empty if it writes none.
RowsView output_of(const Op& call);

}  // namespace lockstep
