#pragma once

#include <string>
#include <vector>

#include "diagnostics/verify/op_watcher.h"

namespace lockstep {

// The least that one op call must move and compute.
struct OpCost {
  std::string label;  // the op, with the shape that tells its uses apart
  bool in_mtp = false;
  double bytes = 0;
  double flops = 0;
  int experts = 0;  // routed experts that some row chose
  int exchanges = 0;
  double received_bytes = 0;  // from other ranks
};

// Counts what a round's ops cost. Counting waits for the device at each op, so it is done in a round of its own; at all
// other times the inner backend runs as it does when serving.
class Meter : public OpWatcher {
 public:
  Meter(const Backend& metered, int trunk_layers) : OpWatcher(metered), trunk_layers_(trunk_layers) {}

  // One entry for each op that `round` calls, as Device::profile numbers them.
  std::vector<OpCost> count(const std::function<void()>& round);

  [[nodiscard]] bool can_be_recorded() const override { return !counting_; }

 private:
  void queue(const Op& call) override;

  // What an op costs beyond writing its output. Nothing, unless it is one of these.
  static void add(OpCost& /*cost*/, const auto& /*call*/) {}
  static void add(OpCost& cost, const op::Embed& call);
  static void add(OpCost& cost, const op::Gather& call);
  static void add(OpCost& cost, const op::Share& call);
  static void add(OpCost& cost, const op::Normalize& call);
  static void add(OpCost& cost, const op::Linear& call);
  static void add(OpCost& cost, const op::ApplyMlp& call);
  static void add(OpCost& cost, const op::HcWrite& call);
  static void add(OpCost& cost, const op::HcRead& call);
  static void add(OpCost& cost, const op::ScreenLogits& call);
  static void add(OpCost& cost, const op::Sample& call);
  void add(OpCost& cost, const op::MixExperts& call);
  void add(OpCost& cost, const op::AddNgram& call);
  void add(OpCost& cost, const op::Recur& call);
  void add(OpCost& cost, const op::Attend& call);

  // Those that have rows.
  std::vector<Segment> live_segments(const Batch& batch);
  int count_chosen(const Experts& experts, const Batch& batch, RowsView in);

  int trunk_layers_;
  bool counting_ = false;
  std::vector<OpCost> costs_;
};

}  // namespace lockstep
