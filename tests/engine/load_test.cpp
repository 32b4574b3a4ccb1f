// Lanes that are reused, requests that fail or go away, and requests that compete.
#include "base/error.h"
#include "diagnostics/verify/op_watcher.h"
#include "engine/toy_engine.h"

namespace lockstep {
namespace {

using State = ToyTest;
using Load = ToyTest;

TEST_F(State, OfAUsedLaneLeavesNoTrace) {
  constexpr int kChunk = 24;
  EngineOptions options = toy_options();
  options.parallel = 1;
  options.context = 64;
  options.prompt_cache_gib = 0;
  std::vector<std::pair<Request, KeptReply>> expected;
  for (int size = 1; size <= 20; ++size) {
    for (const int tokens : {size, kChunk + size}) {
      const Request request = toy_request(toy_prompt(tokens, tokens), 3, size);
      expected.emplace_back(request, Stepper(backend(), toy(), options).fresh(request));
    }
  }
  options.prompt_chunk = kChunk;
  Stepper used(backend(), toy(), options);
  for (const auto& [request, reply] : expected) {
    EXPECT_TRUE(same_reply(reply, used.run(request))) << request.prompt.size() << " tokens";
  }
}

// Gives one token an embedding of NaN.
class PoisonedOps : public OpWatcher {
 public:
  using OpWatcher::OpWatcher;

  Token poisoned = kNone;

 private:
  void after_op(const Op& call) override {
    const auto* embed = std::get_if<op::Embed>(&call);
    if (embed == nullptr) return;
    const RowsView out = embed->out;
    const std::vector<RowInfo> rows = inner().device.fetch(embed->batch.rows, out.count);
    const std::vector<Bf16> nans(out.width, Bf16{0x7FFF});
    for (int row = 0; row < out.count; ++row) {
      if (rows[row].token == poisoned) inner().device.upload(out.row(row), nans.data(), nans.size() * sizeof(Bf16));
    }
  }
};

class BreakableDevice : public ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;

  void wait() override {
    if (broken) fail("the device is gone");
    ForwardingDevice::wait();
  }

  std::atomic<bool> broken = false;
};

TEST_F(State, WithNanFailsOneRequestWhichIsNotCached) {
  PoisonedOps ops(backend());
  ops.poisoned = 1020;
  EngineOptions options = toy_options();
  options.prompt_chunk = 32;
  Stepper engine(ops.backend(), toy(), options);
  Request good = toy_request(toy_prompt(20, 1), 60);
  good.cache = false;
  const KeptReply expected = engine.run(good);

  Request bad = toy_request(toy_prompt(90, 2), 5);
  bad.prompt[12] = ops.poisoned;
  bad.boundaries = {10, 50};
  const auto beside = engine.add(good);
  const KeptReply failed = engine.run(bad);
  EXPECT_EQ(failed.outcome.finish, Finish::kError);
  EXPECT_NE(failed.outcome.error.find("not finite"), std::string::npos);
  EXPECT_TRUE(same_reply(expected, beside->reply));
  EXPECT_EQ(engine.stats().cache_bytes, 0);

  // Two at once, so that they take both lanes and all the spoiled pages.
  const auto other = engine.add(good);
  for (const KeptReply& after : {engine.run(good), other->reply}) {
    EXPECT_TRUE(same_reply(expected, after));
    EXPECT_EQ(after.outcome.accepted, expected.outcome.accepted);
  }
}

TEST_F(State, OfTheIndexerIsTheSameOnRepetitivePromptsAloneAndBatched) {
  EngineOptions options = toy_options();
  options.parallel = 8;
  Stepper engine(backend(), toy(), options);
  const int budget = toy().info().index_budget;
  std::vector<Request> requests;
  std::vector<KeptReply> alone;
  for (const int size : {budget - 2, budget + 9}) {
    std::vector<Token> prompt(size);
    for (int position = 0; position < size; ++position) prompt[position] = 40 + position % 2;
    requests.push_back(toy_request(prompt, 8, size));
    requests.back().cache = false;
    alone.push_back(engine.fresh(requests.back()));
  }
  std::vector<std::shared_ptr<Probe>> probes(8);
  for (size_t run = 0; run < probes.size(); ++run) probes[run] = engine.add(requests[run % 2]);
  engine.drain();
  for (size_t run = 0; run < probes.size(); ++run) EXPECT_TRUE(same_reply(alone[run % 2], probes[run]->reply));
}

TEST_F(Load, CancellingStopsWorkWithinARound) {
  EngineOptions options = toy_options();
  options.parallel = 2;
  options.prompt_chunk = 16;
  Stepper engine(backend(), toy(), options);
  const std::vector<Request> requests = {toy_request(toy_prompt(4, 1), 400), toy_request(toy_prompt(400, 2), 5),
                                         toy_request(toy_prompt(4, 3), 5)};
  const auto decoding = engine.add(requests[0]);
  const auto reading = engine.add(requests[1]);
  const auto queued = engine.add(requests[2]);
  for (int round = 0; round < 4; ++round) engine.step();
  ASSERT_EQ(engine.stats().running, 2);
  ASSERT_EQ(engine.stats().waiting, 1);
  const size_t tokens = decoding->tokens();
  for (const Request& request : requests) *request.cancelled = true;
  engine.step();
  for (const auto& probe : {decoding, reading, queued}) EXPECT_EQ(probe->reply.outcome.finish, Finish::kCancelled);
  EXPECT_EQ(decoding->tokens(), tokens);
  EXPECT_EQ(engine.stats().running + engine.stats().waiting + engine.stats().pages_used, 0);
  EXPECT_FALSE(engine.step());
}

TEST_F(Load, LongPromptsStallNeitherALiveStreamNorAShortPrompt) {
  EngineOptions options = toy_options();
  options.parallel = 5;
  options.prompt_chunk = 32;
  Stepper engine(backend(), toy(kQwenToy), options);
  const auto live = engine.add(toy_request(toy_prompt(4, 1), 400));
  engine.step();
  for (int seed = 2; seed < 5; ++seed) engine.add(toy_request(toy_prompt(500, seed), 1));
  engine.step();
  const auto short_one = engine.add(toy_request(toy_prompt(10, 5), 5));
  for (int round = 0; round < 6; ++round) {
    const size_t before = live->tokens();
    engine.step();
    EXPECT_GT(live->tokens(), before);
    EXPECT_GT(short_one->tokens(), 0);
  }
}

TEST_F(Load, AShortPromptDoesNotWaitForAWholeChunkOfALongOne) {
  EngineOptions options = toy_options();
  options.context = options.prompt_chunk = 2048;
  Stepper engine(backend(), toy(kLlamaToy), options);
  const auto long_one = engine.add(toy_request(toy_prompt(2000, 1), 1));
  const auto short_one = engine.add(toy_request(toy_prompt(10, 2), 1));
  engine.step();
  EXPECT_TRUE(short_one->finished);
  EXPECT_FALSE(long_one->finished);
  engine.step();
  EXPECT_TRUE(long_one->finished);
}

TEST_F(Load, ShortPromptsDoNotStarveALongOne) {
  EngineOptions options = toy_options();
  options.prompt_chunk = 16;
  Stepper engine(backend(), toy(kQwenToy), options);
  const auto long_one = engine.add(toy_request(toy_prompt(120, 1), 1));
  for (int round = 0; round < 120 / 4; ++round) {
    engine.add(toy_request(toy_prompt(16, 2 + round), 0));
    engine.step();
  }
  EXPECT_TRUE(long_one->finished);
}

TEST_F(Load, APausedReaderLosesNothingAndHoldsUpNoOther) {
  Stepper engine(backend(), toy(), toy_options());
  Request request = toy_request(toy_prompt(8, 1), 24, 1);
  const KeptReply plain = engine.fresh(request);
  const auto slow = std::make_shared<Probe>();
  slow->feed(plain.ids(), 3);
  request.watcher = slow;
  engine.add(request);
  for (int round = 0; round < 4; ++round) engine.step();
  slow->pause = true;
  const size_t before = slow->tokens();
  EXPECT_EQ(engine.run(toy_request(toy_prompt(8, 2), 24)).tokens.size(), 24);
  EXPECT_EQ(slow->tokens(), before);
  slow->pause = false;
  engine.drain();
  EXPECT_TRUE(same_reply(plain, slow->reply));
}

TEST_F(Load, LanesAreSetAsideWhenPagesRunOutAndResumeWithTheSameBits) {
  EngineOptions options = toy_options();
  options.context = 0;
  options.pages = 5;
  Stepper engine(backend(), toy(), options);
  std::vector<Request> requests;
  std::vector<std::shared_ptr<Probe>> probes;
  for (int seed = 0; seed < 3; ++seed) {
    // When the quickest lane wants its fourth page the others hold two each, however many drafts it kept.
    requests.push_back(toy_request(toy_prompt(50, seed), 150, seed));
    requests.back().sampling.frequency_penalty = 0.1F;
    probes.push_back(engine.add(requests.back()));
  }
  engine.drain();
  EXPECT_GE(engine.stats().set_aside, 2);
  for (int seed = 0; seed < 3; ++seed) EXPECT_TRUE(same_reply(engine.fresh(requests[seed]), probes[seed]->reply));
}

TEST_F(Load, BadRequestsAndThrowingWatchersFailAlone) {
  struct Throwing : ReplyKeeper {
    bool on_token(const ScoredToken& /*token*/) override { fail("no more"); }
  };
  Engine engine(backend(), toy(), toy_options());
  std::vector<Request> requests = {toy_request({}, 4), toy_request({5, 900000}, 4), toy_request(toy_prompt(513, 1), 4),
                                   toy_request({5}, 4), toy_request({5}, 4)};
  requests[3].watcher = std::make_shared<Throwing>();
  const std::vector<KeptReply> replies = run_together(engine, requests);
  EXPECT_EQ(replies[0].outcome.error, "the prompt is empty");
  EXPECT_EQ(replies[1].outcome.error, "prompt: expected token ids from 0 to 1023, found 900000");
  EXPECT_EQ(replies[2].outcome.error, "the prompt has 513 tokens, but the context holds 512");
  EXPECT_EQ(replies[3].outcome.error, "no more");
  EXPECT_EQ(replies[4].tokens.size(), 4);
}

TEST_F(Load, AFailedDeviceFailsEveryRequestWithItsReason) {
  BreakableDevice device(backend());
  Engine engine(device.backend(), toy(), toy_options());
  device.broken = true;
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_EQ(run_alone(engine, toy_request({5}, 4)).outcome.error, "the engine has stopped: the device is gone");
  }
  EXPECT_NE(engine.stats().fatal_error, "");
}

TEST_F(Load, DestroyingTheEngineCancelsWhatIsOpen) {
  struct Stalled : ReplyKeeper {
    [[nodiscard]] bool paused() const override { return true; }
  };
  const auto watcher = std::make_shared<Stalled>();
  Request request = toy_request({5}, 400);
  request.watcher = watcher;
  Engine(backend(), toy(), toy_options()).submit({request});
  EXPECT_EQ(watcher->take().outcome.finish, Finish::kCancelled);
}

}  // namespace
}  // namespace lockstep
