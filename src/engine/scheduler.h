#pragma once

#include <vector>

#include "engine/planner.h"
#include "engine/shelves/adapter_shelf.h"

namespace lockstep {

// Takes sequences through rounds, one step at a time, on one thread.
class Scheduler {
 public:
  // It counts on from `totals`.
  Scheduler(Backend& backend, Model& model, const EngineOptions& options, EngineStats totals = {});

  [[nodiscard]] const MemoryPlan& memory_plan() const { return workspace_.plan; }
  // Sequences, or prefixes that are not yet on the disk.
  [[nodiscard]] bool has_work() const {
    return !seating_.seated().empty() || !seating_.queue().empty() || seating_.is_saving();
  }
  [[nodiscard]] EngineStats stats() const;

  void add(SequencePtr sequence);
  // Runs a round if any lane has work, and says whether one did. Sequences that ended are added to `ended`.
  bool step(std::vector<SequencePtr>& ended);
  // A step with no round: it only notices the sequences that have ended.
  void retire(std::vector<SequencePtr>& ended);
  void abort_all() { seating_.abort_all(); }
  void clear_cache() { seating_.cache().clear(); }
  // Lets go of the sequences whose end is not yet told, the oldest first, without touching the device. Another
  // scheduler can go on with them.
  std::vector<SequencePtr> release();

 private:
  void fill_masks(const Plan& plan);
  void work_ahead(const Plan& plan);
  void collect(const Plan& plan);
  void collect_scores(Sequence& sequence, const LaneWork& work, const LaneReport& report);
  void collect_tokens(Sequence& sequence, const LaneWork& work, const LaneReport& report);

  Workspace workspace_;
  Drafter drafter_;
  Seating seating_;
  Planner planner_;
  AdapterShelf adapters_;
  WeightsVersionPtr weights_;
  EngineStats totals_;
  uint64_t next_id_ = 0;
  std::vector<SegmentTokens> upcoming_;
};

}  // namespace lockstep
