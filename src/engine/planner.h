#pragma once

#include <vector>

#include "engine/drafts/drafter.h"
#include "engine/prompt_pace.h"
#include "engine/seating.h"
#include "engine/shelves/picture_shelf.h"

namespace lockstep {

// Chooses each round's rows: a window for every decoding lane, then prompt chunks in what is left.
class Planner {
 public:
  Planner(Workspace& workspace, Seating& seating, Drafter& drafter, const EngineOptions& options);

  // Empty if no lane has anything to do. The snapshots' slots are taken from the cache.
  const Plan& plan();
  // Whether the tower worked while the last plan was made.
  [[nodiscard]] bool ran_tower() const { return ran_tower_; }
  [[nodiscard]] const PictureShelf& shelf() const { return shelf_; }
  void observe(const Plan& plan, double seconds, double fetch_seconds);

 private:
  void sort_lanes();
  void run_tower();
  void add_window(Sequence& sequence);
  [[nodiscard]] int prompt_budget() const;
  [[nodiscard]] int paced_prompt_rows() const;
  void share_prompt_rows(int budget);
  void add_chunk(Sequence& sequence, int rows);
  LaneWork& add_work(Sequence& sequence, int rows, std::span<const Token> drafts = {});

  Workspace& workspace_;
  Seating& seating_;
  Drafter& drafter_;
  int prompt_chunk_;
  PromptPace pace_;
  PictureShelf shelf_;
  bool ran_tower_ = false;
  size_t turn_ = 0;  // the seat that gets the first claim on the adjustment table

  Plan plan_;
  std::vector<Sequence*> decoding_;
  std::vector<Sequence*> reading_;
};

}  // namespace lockstep
