// The parts that only do arithmetic: the draft policy on a simulated machine, and the prompt pace.
#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <random>

#include "engine/draft_policy.h"
#include "engine/prompt_pace.h"

namespace lockstep {
namespace {

// In the proportions of a mixture of experts on a GPU: rows are dear at first, and cheap once all experts are read.
RoundCost expert_cost() {
  return RoundCost({.rows = {2.2, 2.5, 3.0, 4.0, 5.9, 8.8, 12.6, 16.4, 20.5},
                    .lane = 0.05,
                    .head_pass_alone = 0.16,
                    .head_pass_full = 0.5,
                    .lanes = 64});
}

// Time that grows with the rows, as where arithmetic is the limit.
RoundCost linear_cost() {
  return RoundCost({.rows = {1, 2}, .head_pass_alone = 0.2, .head_pass_full = 6, .lanes = 64});
}

// The tokens a second over those of plain decoding, for 256 tokens a lane. `right` is the chance that a draft is.
double speedup(const RoundCost& cost, std::optional<int> fixed_depth, int lanes, double right, int streams = 1) {
  DraftPolicy policy(fixed_depth, true, 256, cost);
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  double seconds = 0;
  int tokens = 0;
  std::vector<LaneDrafts> states(lanes);
  std::vector<LaneDrafts*> pointers;
  for (LaneDrafts& state : states) {
    state.limit = 15;
    pointers.push_back(&state);
  }
  while (tokens < 256 * lanes * streams) {
    policy.fill_windows(pointers, 0);
    const int depth = policy.head_depth(lanes, 0);
    int rows = lanes;
    for (LaneDrafts& state : states) {
      // Every true token is 1.
      rows += static_cast<int>(state.window.size());
      const std::vector<Token> gained(std::ranges::find(state.window, 0) - state.window.begin() + 1, 1);
      tokens += static_cast<int>(gained.size());
      policy.learn(state, gained);
      std::vector<Token> drafts(depth);
      for (Token& draft : drafts) draft = std::bernoulli_distribution(right)(random) ? 1 : 0;
      policy.take_chain(state, depth, drafts, std::vector<float>(depth, std::log(0.7F)));
    }
    seconds += cost.seconds(lanes, rows, depth);
  }
  return tokens / seconds / (lanes / cost.seconds(lanes, lanes, 0));
}

TEST(DraftPolicy, ComesCloseToTheBestFixedDepth) {
  for (const int lanes : {1, 4, 16, 64}) {
    for (const double right : {0.5, 0.74, 0.9}) {
      double best = 1;
      for (int depth = 1; depth <= (lanes == 64 ? 4 : 6); ++depth) {
        best = std::max(best, speedup(expert_cost(), depth, lanes, right, 8));
      }
      EXPECT_GT(speedup(expert_cost(), {}, lanes, right, 8), 0.95 * best) << lanes << " lanes, " << right;
    }
  }
}

TEST(DraftPolicy, CostsUnderThreePercentWhereDraftsCannotPay) {
  for (const int lanes : {1, 16, 64}) {
    EXPECT_LT(speedup(expert_cost(), 3, lanes, 0), 0.7);
    EXPECT_GT(speedup(expert_cost(), {}, lanes, 0), 0.97) << lanes << " lanes, a head that is always wrong";
    EXPECT_GT(speedup(linear_cost(), {}, lanes, 0.74), 0.97) << lanes << " lanes, rows that are never cheap";
  }
}

TEST(DraftPolicy, DraftsDeeperBesideAPromptChunk) {
  DraftPolicy policy({}, true, 256, expert_cost());
  const int alone = policy.head_depth(1, 0);
  policy.expect_prompt_rows(1500);
  EXPECT_GT(policy.head_depth(1, 0), alone + 1);
}

TEST(RoundCost, FollowsServedRounds) {
  RoundCost cost = expert_cost();
  for (int round = 0; round < 400; ++round) {
    cost.observe(1, 1, 0, 3);
    cost.observe(1, 4, 0, 6);
  }
  EXPECT_NEAR(cost.seconds(1, 1, 0), 3, 0.2);
  EXPECT_NEAR(cost.seconds(1, 4, 0), 6, 0.4);
}

TEST(CopyFinder, PrefersTheLongerMatchAndFollowsIt) {
  std::vector<Token> tokens(40);
  std::iota(tokens.begin(), tokens.end(), 0);
  tokens.insert(tokens.end(), {17, 18, 19, 99});
  CopyFinder finder;
  EXPECT_EQ(finder.find(tokens).length, 0);
  for (Token token = 10; token < 20; ++token) tokens.push_back(token);
  EXPECT_EQ(finder.find(tokens).source, 20);
  tokens.push_back(20);
  EXPECT_EQ(finder.find(tokens).length, 11);
}

TEST(PromptPace, SettlesAtTheGap) {
  const auto pass_seconds = [](int rows) { return 0.010 + 45e-6 * rows; };
  PromptPace pace(512);
  for (int pass = 0; pass < 10; ++pass) {
    EXPECT_LE(pass_seconds(pace.rows()), PromptPace::kGapSeconds);
    pace.observe(pace.rows(), pass_seconds(pace.rows()));
    pace.observe(30, pass_seconds(30));
  }
  EXPECT_GT(pass_seconds(pace.rows()), 0.95 * PromptPace::kGapSeconds);
  pace.observe(8192, pass_seconds(8192));
  EXPECT_LT(pass_seconds(pace.rows()), 1.2 * PromptPace::kGapSeconds);
}

}  // namespace
}  // namespace lockstep
