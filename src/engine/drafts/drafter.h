#pragma once

#include <span>
#include <vector>

#include "engine/drafts/draft_policy.h"
#include "engine/plan.h"
#include "engine/round/workspace.h"

namespace lockstep {

// All that the engine knows of drafts: each lane's guesses, which of them a round verifies, how many the MTP layer
// makes next, and from which tokens. None of it can change a reply.
class Drafter {
 public:
  // Unless the options fix the depth, it rehearses rounds to learn their cost.
  Drafter(Workspace& workspace, const EngineOptions& options);

  [[nodiscard]] int most_drafts() const { return window_drafts_; }  // in a window
  // The positions past a lane's last token that a round may use.
  [[nodiscard]] int lookahead() const { return 2 * window_drafts_; }

  // While a round is planned. `prompt_rows` is how many it is expected to take besides.
  void choose_windows(std::span<Sequence* const> decoding, int prompt_rows);
  [[nodiscard]] std::span<const Token> window_of(const Sequence& sequence) const {
    return lanes_[sequence.seat.lane].window;
  }
  void add_mtp_work(Plan& plan, int prompt_rows);

  // While the round runs that reads the end of a sequence's prompt. Its lane forgets whoever sat there before.
  void start(const Sequence& sequence);
  // After a round in which the sequence gained so many tokens.
  void learn(const Sequence& sequence, int gained, const LaneWork& work, const LaneReport& report);
  void observe(const Plan& plan, double seconds, double fetch_seconds);

 private:
  void let_watcher_edit(Sequence& sequence, int& spare_rows);

  Workspace& workspace_;
  DraftPolicy policy_;
  int window_drafts_;
  float confidence_;
  std::vector<LaneDrafts> lanes_;
  std::vector<LaneDrafts*> drafting_;
};

}  // namespace lockstep
