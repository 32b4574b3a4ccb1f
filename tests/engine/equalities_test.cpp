#include "diagnostics/verify/equalities.h"

#include "diagnostics/bench/ablations.h"
#include "diagnostics/verify/mtp_check.h"
#include "diagnostics/verify/op_watcher.h"
#include "engine/toy_engine.h"

namespace lockstep {
namespace {

class Equalities : public ToyTest {
 protected:
  static void expect_all_equal(const char* name) {
    const std::vector<EqualityRow> rows = verify_equalities(backend(), toy(name), options(), {});
    ASSERT_EQ(rows.size(), 6);
    for (const EqualityRow& row : rows) EXPECT_EQ(row.verdict, Verdict::kEqual) << row.name << ": " << row.detail;
  }

  static EngineOptions options() {
    EngineOptions options = toy_options();
    options.context = 0;
    options.parallel = 8;
    options.pages = 256;
    options.prompt_chunk = 0;
    return options;
  }

  static std::vector<Request> mixed_requests() {
    std::vector<Request> requests(7);
    for (int seed = 0; seed < 7; ++seed) requests[seed] = toy_request(toy_prompt(3 + 11 * seed, seed), 20, seed / 2);
    requests[3].draft = false;
    requests[5].score_prompt = true;
    return requests;
  }

  // Runs them together under `options`, and returns the sums of their outcomes.
  static Outcome expect_as_alone(Backend& backend, Model& model, const EngineOptions& options) {
    std::vector<KeptReply> expected;
    {
      Stepper alone(ToyTest::backend(), model, toy_options());
      for (const Request& request : mixed_requests()) expected.push_back(alone.fresh(request));
    }
    Engine engine(backend, model, options);
    const std::vector<KeptReply> replies = run_together(engine, mixed_requests());
    Outcome total;
    for (size_t index = 0; index < replies.size(); ++index) {
      EXPECT_TRUE(same_reply(expected[index], replies[index])) << "request " << index;
      total.drafted += replies[index].outcome.drafted;
      total.accepted += replies[index].outcome.accepted;
    }
    return total;
  }
};

TEST_F(Equalities, HoldOnFlashNext) { expect_all_equal(kFlashToy); }
TEST_F(Equalities, HoldOnQwen35) { expect_all_equal(kQwenToy); }
TEST_F(Equalities, HoldOnLlama) { expect_all_equal(kLlamaToy); }

TEST_F(Equalities, HoldWithTheHeadsOwnDraftsKeptAndRejected) {
  for (const char* name : {kFlashToy, kQwenToy}) {
    const Outcome total = expect_as_alone(backend(), toy(name), toy_options());
    EXPECT_GT(total.accepted, 5) << name;
    EXPECT_GT(total.drafted, total.accepted + 5) << name;
  }
}

TEST_F(Equalities, HoldWithPaddedAndRecordedPasses) {
  PretendDevice device(backend());
  EngineOptions options = toy_options();
  options.parallel = 6;
  options.prompt_chunk = 40;
  options.warm_up = true;
  EXPECT_GT(expect_as_alone(device.backend(), toy(), options).accepted, 5);
  EXPECT_LE(device.late_recordings, 2) << "only a scored prompt's draws are not recorded at the start";
}

TEST_F(Equalities, HoldUnderTheAutomaticDepth) {
  EngineOptions options = toy_options();
  options.drafts.reset();
  expect_as_alone(backend(), toy(), options);
}

TEST_F(Equalities, HoldUnderEachAblationWithTheSameDrafts) {
  const Outcome batched = expect_as_alone(backend(), toy(), toy_options());
  for (const Ablations ablate : {Ablations{.sampled_mtp = true}, {.batch_mtp = true, .deltanet_lanes = true}}) {
    EngineOptions options = toy_options();
    options.make_round = ablated_rounds(ablate);
    EXPECT_NEAR(expect_as_alone(backend(), toy(), options).accepted, batched.accepted, 4);
  }
}

TEST_F(Equalities, AreUnverifiedWhereTheFlagsRuleThemOut) {
  EngineOptions options = toy_options();
  options.context = 48;
  options.parallel = 1;
  options.drafts = 0;
  options.prompt_cache_gib = 0;
  std::vector<Verdict> verdicts;
  for (const EqualityRow& row : verify_equalities(backend(), toy(kQwenToy), options, {}))
    verdicts.push_back(row.verdict);
  EXPECT_EQ(verdicts, (std::vector{Verdict::kUnverified, Verdict::kUnverified, Verdict::kUnverified, Verdict::kEqual,
                                   Verdict::kEqual, Verdict::kUnverified}));
}

// In layer 2, a drafted row at position 9 gets a slightly wrong result.
class FaultyDeltaNet : public OpWatcher {
 public:
  using OpWatcher::OpWatcher;

 private:
  void after_op(const Op& call) override {
    const auto* recur = std::get_if<op::Recur>(&call);
    if (recur == nullptr || layer() != 2) return;
    const RowsView out = recur->out;
    Device& device = inner().device;
    for (const Segment& segment : device.fetch(recur->batch.segments, recur->batch.segment_count)) {
      const int row = 9 - segment.position;
      if (row < segment.committed_rows || row >= segment.rows) continue;
      std::vector<Bf16> values = device.fetch(out.row(segment.first_row + row), out.width);
      for (Bf16& value : values) value.bits ^= 1;
      device.upload(out.row(segment.first_row + row), values.data(), values.size() * sizeof(Bf16));
    }
  }
};

TEST_F(Equalities, NameThePositionLayerAndOpOfAPlantedFault) {
  FaultyDeltaNet faulty(backend());
  EngineOptions options = toy_options();
  options.context = 48;
  const std::vector<EqualityRow> rows = verify_equalities(faulty.backend(), toy(kQwenToy), options, {});
  EXPECT_EQ(rows[0].verdict, Verdict::kDiffers);
  EXPECT_TRUE(rows[0].detail.ends_with("first at position 9, layer 2, op deltanet")) << rows[0].detail;
  EXPECT_EQ(rows[3].verdict, Verdict::kEqual) << "no drafts are involved";
}

using BatchedMtp = ToyTest;

TEST_F(BatchedMtp, EqualsEachLaneAloneAndCatchesItsControl) {
  ASSERT_GE(mtp_shapes().size(), 18);
  for (const char* name : {kFlashToy, kQwenToy}) {
    MtpCheck check(backend(), toy(name));
    int stopped_chains = 0;
    for (const MtpShape& shape : mtp_shapes()) {
      const MtpResult result = check.run(shape);
      EXPECT_EQ(result.difference, "") << name << ", " << shape.name();
      if (shape.confidence == 0) {
        EXPECT_GE(result.drafts, 2 * shape.lanes) << shape.name();
      }
      stopped_chains += result.stopped_chains;
    }
    EXPECT_GT(stopped_chains, 10) << name;
    EXPECT_NE(check.run(mtp_shapes().front(), true).difference, "") << name;
  }
}

}  // namespace
}  // namespace lockstep
