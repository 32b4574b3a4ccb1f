#pragma once

#include <string>
#include <vector>

#include "diagnostics/verify/forwarding_backend.h"

namespace lockstep {

// The least that one op call must move and compute.
struct OpCost {
  std::string label;  // the op, with the shape that tells its uses apart
  bool in_mtp = false;
  double bytes = 0;
  double flops = 0;
  int experts = 0;  // routed experts that some row chose
};

// A backend that can count what a round's ops cost. Counting waits for the device at each op, so it is done in a round
// of its own; at all other times the inner backend runs as it does when serving.
class Meter : public ForwardingBackend {
 public:
  Meter(Backend& inner, int trunk_layers) : ForwardingBackend(inner), device_(inner), trunk_layers_(trunk_layers) {}

  // `round` must pass its ops through `profile`. Returns one entry for each of the calls that `profile` numbers.
  std::vector<OpCost> count(const std::function<void()>& round);

  void replay(uint64_t key, const std::function<void()>& work) override { device_.replay(key, work); }
  void record(uint64_t key, const std::function<void()>& work) override { device_.record(key, work); }
  std::vector<LaunchTime> profile(const std::function<void()>& work) override;
  size_t reserve_scratch(const std::function<void()>& largest) override;

 private:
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

  // Starts a call's entry with the bytes of its activations. Outside `count`, the entry is thrown away.
  OpCost& note(std::string label, std::initializer_list<RowsView> activations);
  // Those that have rows; none outside `count`.
  std::vector<Segment> live_segments(const Batch& batch);
  int count_chosen(const Experts& experts, const Batch& batch, RowsView in);

  Backend& device_;
  int trunk_layers_;
  bool counting_ = false;
  bool reserving_ = false;
  std::vector<OpCost> costs_;
};

}  // namespace lockstep
