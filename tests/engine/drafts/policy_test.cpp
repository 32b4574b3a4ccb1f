// The parts that only do arithmetic: the draft policy on a simulated machine, and the prompt pace.
#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <random>

#include "engine/drafts/draft_policy.h"
#include "engine/prompt_pace.h"

namespace lockstep {
namespace {

// In the proportions of a mixture of experts on a GPU: rows are dear at first, and cheap once all experts are read.
RoundCost expert_cost() {
  return RoundCost(
      {.rows = {{1, 2.2}, {2, 2.5}, {4, 3.0}, {8, 4.0}, {16, 5.9}, {32, 8.8}, {64, 12.6}, {128, 16.4}, {256, 20.5}},
       .lane = 0.05,
       .mtp_pass = {{1, 0.16}, {64, 0.5}}});
}

// Time that grows with the rows, as where arithmetic is the limit.
RoundCost linear_cost() { return RoundCost({.mtp_pass = {{1, 0.2}, {64, 6}}}); }

// As measured on an H200, where tiles put steps in the curve.
RoundCost stepped_cost() {
  return RoundCost({.rows = {{1, 2.7},
                             {4, 4.0},
                             {8, 5.5},
                             {9, 6.5},
                             {16, 8.5},
                             {17, 8.9},
                             {32, 12.8},
                             {33, 13.7},
                             {64, 18.3},
                             {65, 19.6},
                             {128, 25},
                             {129, 28},
                             {256, 31},
                             {257, 37},
                             {320, 40}},
                    .lane = 0.07,
                    .mtp_pass = {{1, 0.15}, {4, 0.21}, {16, 0.35}, {64, 0.7}},
                    .has_tiles = true});
}

struct Served {
  double speedup = 0;  // the tokens a second over those of plain decoding
  double round_seconds = 0;
};

// 256 tokens a lane and stream. `right` is the chance that a draft is; leads tell it give or take `spread`.
Served serve(const RoundCost& cost, std::optional<int> fixed_depth, int lanes, double right, int streams,
             double spread = 0) {
  DraftPolicy policy(fixed_depth, true, 256, cost);
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  double seconds = 0;
  int tokens = 0;
  int rounds = 0;
  std::vector<LaneDrafts> states(lanes);
  std::vector<LaneDrafts*> pointers;
  for (LaneDrafts& state : states) {
    state.limit = 15;
    pointers.push_back(&state);
  }
  while (tokens < 256 * lanes * streams) {
    policy.fill_windows(pointers, 0);
    const int depth = policy.mtp_depth(lanes, 0);
    int rows = lanes;
    for (LaneDrafts& state : states) {
      // Every true token is 1.
      rows += static_cast<int>(state.window.size());
      const std::vector<Token> gained(std::ranges::find(state.window, 0) - state.window.begin() + 1, 1);
      tokens += static_cast<int>(gained.size());
      policy.learn(state, gained);
      std::vector<Token> drafts(depth);
      std::vector<float> leads(depth);
      for (int index = 0; index < depth; ++index) {
        const double luck = std::uniform_real_distribution(-spread, spread)(random);
        drafts[index] = std::bernoulli_distribution(right + luck)(random) ? 1 : 0;
        leads[index] = static_cast<float>(0.7 + luck);
      }
      policy.take_chain(state, depth, drafts, leads);
    }
    seconds += cost.seconds(lanes, rows, depth);
    ++rounds;
  }
  return {tokens / seconds / (lanes / cost.seconds(lanes, lanes, 0)), seconds / rounds};
}

double speedup(const RoundCost& cost, std::optional<int> fixed_depth, int lanes, double right, int streams = 1) {
  return serve(cost, fixed_depth, lanes, right, streams).speedup;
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

TEST(DraftPolicy, KeepsItsPaceWhenDraftsGetALittleBetter) {
  for (const int lanes : {5, 16, 64}) {
    const Served worse = serve(stepped_cost(), {}, lanes, 0.73, 8, 0.23);
    const Served better = serve(stepped_cost(), {}, lanes, 0.76, 8, 0.23);
    EXPECT_GT(worse.round_seconds / better.round_seconds, 0.97) << lanes << " lanes";
    EXPECT_GT(worse.speedup, serve(stepped_cost(), 3, lanes, 0.73, 8, 0.23).speedup * 0.99) << lanes << " lanes";
  }
}

TEST(DraftPolicy, VerifiesOnlyTheLikeliestDraftsWhereARowFetchesExperts) {
  RoundCost cost({.rows = {{1, 2.9}, {4, 4.2}}, .mtp_pass = {{1, 0.25}}, .misses = {1200, 48}});
  cost.observe(1, 1, 0, 7.9, 5);
  EXPECT_NEAR(cost.seconds(1, 4, 0), 4.2 + 19.9, 0.2);
  EXPECT_LT(serve(cost, 1, 1, 0.7, 32, 0.3).speedup, 1);
  EXPECT_GT(serve(cost, {}, 1, 0.7, 32, 0.3).speedup, 1.01);
}

TEST(PromptPace, TakesTurnsWhereAPassFetchesAllExperts) {
  PromptPace pace(512, true);
  EXPECT_GE(pace.rows(1), 8192);
  pace.observe(8192, 1.2);
  EXPECT_GE(pace.rows(0), 8192) << "no one waits";
  int rounds = 0;
  for (; pace.rows(1) == 0; ++rounds) pace.observe(0, 0.011);
  EXPECT_EQ(rounds, 37);
}

TEST(DraftPolicy, DraftsDeeperBesideAPromptChunk) {
  DraftPolicy policy({}, true, 256, expert_cost());
  const int alone = policy.mtp_depth(1, 0);
  policy.expect_prompt_rows(1500);
  EXPECT_GT(policy.mtp_depth(1, 0), alone + 1);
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

TEST(RoundCost, KeepsItsStepsWhileItLearns) {
  RoundCost cost = stepped_cost();
  const auto truth = [](int lanes, int rows) { return 1.3 * stepped_cost().seconds(lanes, rows, 3); };
  for (int round = 0; round < 200; ++round) cost.observe(64, 256, 3, truth(64, 256));
  for (const int rows : {256, 257, 300}) EXPECT_NEAR(cost.seconds(64, rows, 3) / truth(64, rows), 1, 0.01);
  EXPECT_NEAR(cost.seconds(5, 9, 3) / cost.seconds(5, 8, 3), truth(5, 9) / truth(5, 8), 0.01);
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

TEST(PromptPace, ReadsOnWhenWindowsAloneFillTheGap) {
  constexpr int kWindowRows = 400;
  PromptPace pace(512);
  int read = 0;
  for (int pass = 0; pass < 40; ++pass) {
    const int rows = pace.rows(kWindowRows);
    pace.observe(rows, PromptPace::kGapSeconds + 45e-6 * rows);
    read += rows;
  }
  EXPECT_GE(read, 40 * kWindowRows);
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
