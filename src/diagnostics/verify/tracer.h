#pragma once

#include <optional>
#include <string>
#include <unordered_map>

#include "diagnostics/verify/op_watcher.h"
#include "models/model.h"

namespace lockstep {

struct TracedDifference {
  int position = 0;  // of the row
  int layer = 0;     // the model's layer count for what follows the last
  std::string op;
};

// Holds every op of the trunk to the one rule: rows with the same tokens up to them get the same bits.
// It needs no notion of which runs are being compared. An engine must run `model()` on `backend()`.
class Tracer : public OpWatcher {
 public:
  // Rows before `first_position` are not traced.
  Tracer(Backend& inner, Model& model, int first_position);
  ~Tracer() override;

  Model& model() { return *model_; }
  // The lowest position at which the rule was broken, and the first op that broke it there.
  [[nodiscard]] const std::optional<TracedDifference>& first_difference() const { return first_; }

 private:
  class TracedModel;
  struct TracedRow {
    int position = 0;
    std::vector<uint64_t>* hashes = nullptr;  // of each op's output the first time; null if it is not traced
  };

  void name_rows(std::span<const SegmentTokens> segments);
  void after_op(const Op& call) override;
  void after_sample(const op::Sample& call);
  void compare(const TracedRow& row, uint64_t hash, int at_layer, std::string_view op);

  std::unique_ptr<Model> model_;
  int first_position_;
  std::unordered_map<uint64_t, std::vector<uint64_t>> hashes_;  // by a hash of the row's tokens
  std::vector<TracedRow> rows_;
  bool in_trunk_ = false;
  bool follows_screen_ = false;
  size_t call_ = 0;  // of the ops in this pass
  std::optional<TracedDifference> first_;
  size_t first_call_ = 0;
};

}  // namespace lockstep
