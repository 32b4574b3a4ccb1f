// What must stay exact inside a window, and where drafts come from.
#include <cmath>
#include <set>

#include "engine/toy_engine.h"

namespace lockstep {
namespace {

using Drafts = ToyTest;

TEST_F(Drafts, StopAtTheEndOfTheContext) {
  EngineOptions options = toy_options();
  options.drafts = 5;
  Stepper engine(backend(), toy(kQwenToy), options);
  const Request request = toy_request(toy_prompt(509, 1), 100);
  const KeptReply reply = engine.run(request);
  EXPECT_EQ(reply.tokens.size(), 3);
  EXPECT_EQ(reply.outcome.finish, Finish::kLength);
  EXPECT_GT(reply.outcome.drafted, 0);
  EXPECT_TRUE(same_reply(engine.fresh(request), reply));
}

TEST_F(Drafts, CountTowardsPenaltiesRowByRow) {
  Stepper engine(backend(), toy(), toy_options());
  for (const uint64_t seed : {0, 1}) {
    Request request = toy_request(toy_prompt(9, seed), 30, seed);
    request.logit_bias = {{7, 40}, {11, 40}, {request.prompt[0], 41}};
    const KeptReply unpenalized = engine.fresh(request);
    request.sampling.frequency_penalty = 1.2F;
    request.sampling.presence_penalty = 0.3F;
    request.sampling.repetition_penalty = 1.1F;
    const KeptReply plain = engine.fresh(request);
    const std::vector<Token> ids = plain.ids();
    EXPECT_NE(ids, unpenalized.ids());
    EXPECT_LT(std::set(ids.begin(), ids.end()).size(), 15) << "windows must repeat tokens";
    const KeptReply drafted = engine.run_fed(request, plain);
    EXPECT_TRUE(same_reply(plain, drafted));
    EXPECT_GT(drafted.outcome.accepted, 10);
  }
}

TEST_F(Drafts, EndAtMinTokensExactly) {
  Stepper engine(backend(), toy(), toy_options());
  for (int least = 0; least < 9; ++least) {
    Request request = toy_request(toy_prompt(4, 2), 30, least);
    request.stop_tokens = {5};
    request.logit_bias = {{5, 100}};
    request.min_tokens = least;
    request.constrained = least % 3 == 0;
    const KeptReply plain = engine.fresh(request);
    EXPECT_EQ(plain.tokens.size(), least + 1);
    EXPECT_EQ(plain.outcome.finish, Finish::kEndToken);
    EXPECT_TRUE(same_reply(plain, engine.run_fed(request, plain)));
  }
}

// Each token must have the other parity than the one before it.
class AlternatingGrammar : public Probe {
 public:
  size_t allowed_drafts(std::span<const Token> drafts) override {
    size_t count = 0;
    while (count < drafts.size() && drafts[count] % 2 == parity_at(count)) ++count;
    return count;
  }
  void fill_masks(std::span<const Token> drafts, std::span<uint32_t> masks) override {
    const size_t words = masks.size() / (drafts.size() + 1);
    for (size_t word = 0; word < masks.size(); ++word) masks[word] &= 0x55555555U << parity_at(word / words);
  }

 private:
  [[nodiscard]] int parity_at(size_t draft) const { return static_cast<int>((tokens() + draft) % 2); }
};

TEST_F(Drafts, DrawUnderTheMaskOfTheirOwnRow) {
  Stepper engine(backend(), toy(), toy_options());
  const auto constrained = [](bool draft) {
    Request request = toy_request(toy_prompt(12, 3), 24, 1);
    request.constrained = true;
    request.draft = draft;
    request.watcher = std::make_shared<AlternatingGrammar>();
    return request;
  };
  const KeptReply plain = engine.run(constrained(false));
  for (int index = 0; index < 24; ++index) EXPECT_EQ(plain.tokens.at(index).token % 2, index % 2);
  const auto beside = engine.add(constrained(true));
  const KeptReply fed = engine.run_fed(constrained(true), plain);
  EXPECT_TRUE(same_reply(plain, fed));
  EXPECT_TRUE(same_reply(plain, beside->reply));
  EXPECT_GT(fed.outcome.accepted, 8);
}

TEST_F(Drafts, LeaveNothingBehindAStopInsideAWindow) {
  Stepper engine(backend(), toy(), toy_options());
  const Request request = toy_request(toy_prompt(58, 4), 20, 1);
  const KeptReply plain = engine.fresh(request);
  const std::vector<Token> ids = plain.ids();
  for (int stop = 1; stop <= 11; ++stop) {
    Request cut = request;
    cut.cache_salt = std::to_string(stop);
    const auto probe = std::make_shared<Probe>();
    probe->stop_after = stop;
    cut.watcher = probe;
    const KeptReply reply = engine.run_fed(cut, plain);
    EXPECT_EQ(reply.outcome.finish, Finish::kWatcher);
    EXPECT_EQ(first_difference(plain.tokens, reply.tokens), stop);

    Request next = toy_request(joined(joined(request.prompt, std::span(ids).first(stop)), toy_prompt(3, 5)), 4, 1);
    next.cache_salt = cut.cache_salt;
    const KeptReply resumed = engine.run(next);
    EXPECT_EQ(resumed.outcome.cached_tokens, 58 + stop - 1);
    EXPECT_TRUE(same_reply(engine.fresh(next), resumed)) << "stopped after " << stop;
  }
}

TEST_F(Drafts, AreCopiedFromTheContextWhereThereIsNoHead) {
  Stepper engine(backend(), toy(kLlamaToy), toy_options());
  Request request = toy_request(toy_prompt(10, 6), 40);
  request.logit_bias = {{9, 100}};
  const KeptReply reply = engine.run(request);
  EXPECT_GT(reply.outcome.accepted, 15);
  EXPECT_TRUE(same_reply(engine.fresh(request), reply));
}

TEST_F(Drafts, StopUnderTheConfidenceFloor) {
  const auto drafted = [](float confidence) {
    EngineOptions options = toy_options();
    options.confidence = confidence;
    const Outcome outcome = Stepper(backend(), toy(), options).run(toy_request(toy_prompt(10, 7), 16, 1)).outcome;
    return static_cast<double>(outcome.drafted) / outcome.rounds;
  };
  EXPECT_GT(drafted(0), 2);
  EXPECT_LT(drafted(0.9F), drafted(0) - 0.5);
}

TEST_F(Drafts, ComeFromLowIdsAddedTokensAndTokensInUse) {
  const std::vector<Token> added = {1001, 3};
  DraftVocabulary vocabulary(backend(), toy().lm_head(), 100, added);
  const auto columns = [&] {
    vocabulary.flush();
    const auto tokens = backend().device.fetch(vocabulary.column_tokens(), vocabulary.matrix().outputs());
    return std::multiset(tokens.begin(), tokens.end());
  };
  EXPECT_EQ(columns().count(3) + columns().count(99) + columns().count(1001), 3);
  EXPECT_EQ(columns().count(500), 0);
  for (Token token = 500; token < 600; ++token) {
    vocabulary.see(std::vector{token, token, Token{5}});
    if (token % 7 == 0) vocabulary.flush();
  }
  const auto last = columns();
  for (const Token token : {5, 1001, 580, 590, 599}) EXPECT_EQ(last.count(token), 1) << token;
  EXPECT_EQ(last.count(500), 0) << "the ring keeps the latest";
}

TEST_F(Drafts, AreKeptThroughASmallDraftVocabulary) {
  EngineOptions options = toy_options();
  options.draft_low_ids = 130;
  Stepper engine(backend(), toy(), options);
  const Request request = toy_request(toy_prompt(10, 8), 40);
  const KeptReply first = engine.run(request);
  const KeptReply second = engine.run(request);
  EXPECT_TRUE(same_reply(engine.fresh(request), first));
  EXPECT_TRUE(same_reply(first, second));
  EXPECT_GT(second.outcome.accepted, first.outcome.accepted) << "the first reply's tokens have joined it";
}

}  // namespace
}  // namespace lockstep
