#include "engine/cache/snapshot_policy.h"

#include <gtest/gtest.h>

#include <numeric>

namespace lockstep {
namespace {

using Lengths = std::vector<int>;

// A slot is as large as eight pages, which puts the interval at 1,024 tokens.
class Marks : public testing::Test {
 protected:
  static constexpr LayerBytes kRecurrent{.slot = 8 << 10, .page = 1 << 10};
  static constexpr int kSnapshotSlots = 3;

  // Tokens count up from 0, and from `branch` on from a number that `variant` chooses.
  static SequencePtr prompt(int size, Lengths boundaries = {}, int branch = 0, int variant = 0) {
    std::vector<Token> tokens(size);
    std::iota(tokens.begin(), tokens.end(), 0);
    std::iota(tokens.begin() + branch, tokens.end(), branch + 10000 * variant);
    return std::make_shared<Sequence>(Request{.prompt = tokens, .max_tokens = 1, .boundaries = std::move(boundaries)},
                                      ModelInfo{.vocabulary = 100000}, 8192);
  }
  Lengths marks_of(const SequencePtr& sequence, int branch = 0) {
    policy_.place_marks(*sequence, branch);
    return sequence->seat.marks;
  }

  PagePool pool_{256};
  MemoryPlan plan_{.store = {.lanes = 1, .slots = 1 + kSnapshotSlots}, .cache_cap_bytes = 1 << 20};
  PromptCache cache_{pool_, kRecurrent, plan_};
  SnapshotPolicy policy_{cache_, kRecurrent};
};

TEST_F(Marks, StandBeforeTheLastTokenAndAtIntervalsThatAreNotCloseToIt) {
  EXPECT_EQ(marks_of(prompt(100)), Lengths{99});
  EXPECT_EQ(marks_of(prompt(3000)), (Lengths{1024, 2048, 2999}));
  EXPECT_EQ(marks_of(prompt(2100)), (Lengths{1024, 2099}));
}

TEST_F(Marks, StandAtTheFirstMessageBoundaryAndTheLastThree) {
  EXPECT_EQ(marks_of(prompt(100, {10, 20, 30, 40, 50, 60})), (Lengths{10, 40, 50, 60, 99}));
}

TEST_F(Marks, StandWhereAPromptBranchesWellPastWhatItResumed) {
  EXPECT_EQ(marks_of(prompt(100), 32), (Lengths{32, 99}));
  const SequencePtr resumed = prompt(100, {10});
  resumed->seat.position = 20;
  EXPECT_EQ(marks_of(resumed, 51), Lengths{99});
}

TEST_F(Marks, AreOnlyBeforeTheLastTokenWithoutRecurrentState) {
  const LayerBytes pages_only{.page = 1 << 10};
  PromptCache cache(pool_, pages_only, plan_);
  const SequencePtr sequence = prompt(3000, {10, 20});
  SnapshotPolicy(cache, pages_only).place_marks(*sequence, 500);
  EXPECT_EQ(sequence->seat.marks, Lengths{2999});
}

TEST_F(Marks, AreAskedForByAQueuedPromptThatSharesEnough) {
  const std::vector<SequencePtr> seated = {prompt(500)};
  marks_of(seated[0]);
  EXPECT_FALSE(policy_.waits_for_another(*prompt(400, {}, 31, 1), seated, 0, 399));
  EXPECT_FALSE(policy_.waits_for_another(*prompt(400, {}, 200, 1), seated, 190, 399));
  EXPECT_TRUE(policy_.waits_for_another(*prompt(400, {}, 200, 1), seated, 0, 399));
  EXPECT_TRUE(policy_.waits_for_another(*prompt(400, {}, 210, 2), seated, 0, 399)) << "a mark nearby serves it too";
  EXPECT_EQ(seated[0]->seat.marks, (Lengths{200, 499}));
  EXPECT_EQ(seated[0]->seat.awaited, 200);
  seated[0]->seat.position = 300;
  EXPECT_FALSE(policy_.waits_for_another(*prompt(400, {}, 250, 1), seated, 0, 399)) << "it is past that prefix";
}

TEST_F(Marks, GiveScarceSlotsToTheLongestPrefixesOfAChunk) {
  const SequencePtr sequence = prompt(100, {10, 40, 50, 60});
  marks_of(sequence);
  Lengths taken;
  for (const Snapshot& snapshot : policy_.take_snapshots(*sequence, 60)) taken.push_back(snapshot.length);
  EXPECT_EQ(taken, (Lengths{40, 50, 60}));
  EXPECT_EQ(sequence->seat.marks, Lengths{99});
}

}  // namespace
}  // namespace lockstep
