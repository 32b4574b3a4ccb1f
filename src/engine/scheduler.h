#pragma once

#include <vector>

#include "engine/planner.h"

namespace lockstep {

// Takes streams through rounds, one step at a time, on one thread.
class Scheduler {
 public:
  Scheduler(Backend& ops, Model& model, const EngineOptions& options);

  [[nodiscard]] const MemoryPlan& memory_plan() const { return workspace_.plan; }
  [[nodiscard]] bool has_streams() const { return !seating_.seated().empty() || !seating_.queue().empty(); }
  [[nodiscard]] EngineStats stats() const;

  void add(StreamPtr stream);
  // Runs a round if any lane has work, and says whether one did. Streams that ended are added to `ended`.
  bool step(std::vector<StreamPtr>& ended);
  // Ends every stream without touching the device.
  void end_all(Finish finish, const std::string& error, std::vector<StreamPtr>& ended);

 private:
  void poll_streams();
  void fill_masks(const Plan& plan);
  void work_ahead(const Plan& plan);
  void collect(const Plan& plan);
  void collect_scores(Stream& stream, const LaneWork& work, const LaneReport& report);
  void collect_tokens(Stream& stream, const LaneWork& work, const LaneReport& report);

  Workspace workspace_;
  DraftPolicy policy_;
  Seating seating_;
  Planner planner_;
  EngineStats totals_;
  uint64_t next_id_ = 0;
  std::vector<SegmentTokens> upcoming_;
};

}  // namespace lockstep
