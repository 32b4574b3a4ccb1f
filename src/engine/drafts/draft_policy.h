#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "engine/drafts/acceptance.h"
#include "engine/drafts/copy_finder.h"
#include "engine/drafts/round_cost.h"
#include "ops/sampling.h"

namespace lockstep {

// What one source expects a lane's next tokens to be.
struct Guess {
  int count = 0;
  std::array<Token, kMaxDrafts> tokens{};
  std::array<int, kMaxDrafts> grades{};
  std::array<float, kMaxDrafts> chances{};  // that it and all before it are kept
  HitRate record;                           // of this source in this lane
};

struct LaneDrafts {
  Guess mtp;
  Guess copy;
  CopyFinder finder;
  int limit = 0;              // the most that this round's window may take
  std::vector<Token> window;  // what it takes
};

// Decides which drafts are verified and how many the MTP layer makes, for the most tokens a second. Guesses are scored
// against the tokens that follow whether or not they were verified, so it goes on learning while it drafts nothing.
class DraftPolicy {
 public:
  static constexpr int kMostAutoDepth = 6;

  // With `fixed_depth` it takes that many whatever they cost.
  DraftPolicy(std::optional<int> fixed_depth, bool has_mtp, int draft_rows, RoundCost cost);

  // The prompt rows of the round that the next choice is for. Beside many, a draft's row costs next to nothing.
  void expect_prompt_rows(int rows) { prompt_rows_ = rows; }
  // Before a round: looks for a copy in the lane's `tokens`, and then fills every window.
  void look_for_copy(LaneDrafts& lane, std::span<const Token> tokens);
  void fill_windows(std::span<LaneDrafts* const> lanes, int other_lanes);
  // The MTP layer's passes in this round, for `lanes` that draft. Call it once a round.
  int mtp_depth(int lanes, int other_lanes);
  // Whether the MTP layer should keep its pages up in a round that has no pass of it.
  [[nodiscard]] bool mtp_is_wanted(int rows) const;

  // After a round: the tokens that the lane gained, and the MTP layer's drafts of those that follow.
  void learn(LaneDrafts& lane, std::span<const Token> gained);
  void take_chain(LaneDrafts& lane, int depth, std::span<const Token> tokens, std::span<const float> leads);
  RoundCost& cost() { return cost_; }

 private:
  static constexpr int kChanceBins = 8;
  // The recent chances of the drafts at one depth.
  struct DepthRecord {
    std::array<float, kChanceBins> drafts{};
    std::array<float, kChanceBins> kept{};
    float chains = 0;

    void add(float chance, float memory);
  };
  struct Offer {
    float chance = 0;
    int lane = 0;
  };

  [[nodiscard]] double seconds(int lanes, double rows, int mtp_passes) const {
    return cost_.seconds(lanes, rows + prompt_rows_, mtp_passes);
  }
  [[nodiscard]] const Guess& better_guess(const LaneDrafts& lane) const;
  [[nodiscard]] size_t offers_worth_taking(int drafting_lanes, int other_lanes) const;
  [[nodiscard]] int best_depth(int lanes, int other_lanes) const;

  std::optional<int> fixed_depth_;
  bool has_mtp_;
  int draft_rows_;
  RoundCost cost_;
  Acceptance mtp_acceptance_;
  Acceptance copies_;
  float memory_;  // how many guesses the estimates rest on
  std::array<DepthRecord, kMostAutoDepth> depths_;
  // Each draft's chance if those before it are kept. The size shares no factor with the depth, so all get replaced.
  std::array<float, 4 * kMostAutoDepth + 1> recent_steps_{};
  size_t next_step_ = 0;
  int prompt_rows_ = 0;
  int depth_ = 0;
  double rounds_since_trial_ = 0;
  std::vector<Offer> offers_;
};

}  // namespace lockstep
