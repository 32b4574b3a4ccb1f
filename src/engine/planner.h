#pragma once

#include <vector>

#include "engine/drafts/draft_policy.h"
#include "engine/prompt_pace.h"
#include "engine/seating.h"

namespace lockstep {

// The next round: the work of each lane in it, and whose it is.
struct Plan {
  std::vector<LaneWork> work;
  std::vector<Sequence*> sequences;
  int rows = 0;
  int prompt_rows = 0;
  int lanes_with_rows = 0;
  int mtp_depth = 0;
};

// Chooses each round's rows: a window for every decoding lane, then prompt chunks in what is left.
class Planner {
 public:
  Planner(Workspace& workspace, Seating& seating, DraftPolicy& policy, const EngineOptions& options);

  // The positions past a lane's last token that a round may use.
  [[nodiscard]] int lookahead() const { return 2 * window_drafts_; }

  // Empty if no lane has anything to do. The windows' drafts are left at the end of their sequences' tokens, and the
  // snapshots' slots are taken from the cache.
  const Plan& plan();
  void observe(const Plan& plan, double seconds);

 private:
  void sort_lanes();
  void choose_drafts();
  void let_watcher_edit(Sequence& sequence, int& spare_rows) const;
  void add_window(Sequence& sequence);
  [[nodiscard]] int prompt_budget() const;
  [[nodiscard]] int paced_prompt_rows() const;
  void share_prompt_rows(int budget);
  void add_chunk(Sequence& sequence, int rows);
  void add_mtp_work();
  LaneWork& add_work(Sequence& sequence, int rows);

  Workspace& workspace_;
  Seating& seating_;
  DraftPolicy& policy_;
  int window_drafts_;
  int prompt_chunk_;
  float confidence_;
  PromptPace pace_;
  size_t turn_ = 0;  // the seat that gets the first claim on the adjustment table

  Plan plan_;
  std::vector<Sequence*> decoding_;
  std::vector<Sequence*> reading_;
  std::vector<LaneDrafts*> drafting_;
  std::vector<std::vector<Snapshot>> snapshots_;  // by lane
};

}  // namespace lockstep
