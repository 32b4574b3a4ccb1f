#include "checkpoint/checkpoint.h"
#include "diagnostics/verify/equalities.h"
#include "engine/toy_engine.h"

namespace lockstep {
namespace {

constexpr const char* kSeeingToy = "seeing-flash-next";
constexpr Token kImagePad = 1011;

class Pictures : public ToyTest {
 protected:
  static PicturePtr picture(int rows, int columns, uint64_t seed) {
    return random_picture({rows * kRowSide, columns * kRowSide}, 1, seed);
  }

  // The same text before each picture, and five tokens after the last.
  static Request request_with(const std::vector<PicturePtr>& pictures, int text = 7, int max_tokens = 12) {
    Request request = toy_request({}, max_tokens, 1);
    for (const PicturePtr& one : pictures) {
      request.prompt = joined(request.prompt, toy_prompt(text, 2));
      request.pictures.push_back({static_cast<int>(request.prompt.size()), one});
      request.prompt.insert(request.prompt.end(), one->rows(), kImagePad);
    }
    request.prompt = joined(request.prompt, toy_prompt(5, 3));
    return request;
  }
};

TEST_F(Pictures, VerifyCoversThem) {
  EngineOptions options = toy_options();
  options.pages = 128;
  std::string notes;
  for (const char* name : {kSeeingToy, "seeing-qwen3.5"}) {
    const VerifyOptions noting{.note = [&](const std::string& note) { notes += note; }};
    for (const EqualityRow& row : verify_equalities(backend(), toy(name), options, noting))
      EXPECT_EQ(row.verdict, Verdict::kEqual) << row.name << ": " << row.detail;
  }
  EXPECT_NE(notes.find("some with pictures"), std::string::npos);
}

TEST_F(Pictures, OnlyTheTextBeforeAnotherOneIsReused) {
  Stepper engine(backend(), toy(kSeeingToy), toy_options());
  const PicturePtr wide = picture(2, 4, 1);
  Image reshaped({4 * kRowSide, 2 * kRowSide});
  reshaped.rgb = wide->frames[0].rgb;
  const auto run = [&](const PicturePtr& one) {
    Request request = request_with({one}, 100);
    request.boundaries = {100};
    KeptReply reply = engine.run(request);
    EXPECT_TRUE(same_reply(engine.fresh(request), reply));
    return reply;
  };
  const KeptReply first = run(wide);
  for (const PicturePtr& other : {picture(2, 4, 2), make_picture({reshaped})}) {
    const KeptReply reply = run(other);
    EXPECT_EQ(reply.outcome.cached_tokens, 100);
    EXPECT_FALSE(same_reply(first, reply));
  }
  EXPECT_EQ(run(wide).outcome.cached_tokens, 112);
  EXPECT_EQ(engine.stats().pictures, 3);
}

TEST_F(Pictures, TheArchiveTellsThemApartToo) {
  const std::vector<Token> tokens(70, kImagePad);
  const auto spelling = [&](uint64_t seed, int first) {
    return PrefixKey(tokens, "", std::vector<PlacedPicture>{{63, picture(1, 2, seed)}}).spelling(first, 6);
  };
  EXPECT_NE(spelling(1, 58), spelling(2, 58));
  EXPECT_EQ(spelling(1, 57), spelling(2, 57));
}

TEST_F(Pictures, AChunkMayEndAnywhere) {
  Stepper engine(backend(), toy(kSeeingToy), toy_options());
  Request request = request_with({picture(3, 2, 1), picture(2, 5, 2)}, 7, 4);
  request.score_prompt = true;
  const KeptReply whole = engine.fresh(request);
  for (request.prompt_chunk = 1; request.prompt_chunk < 32; ++request.prompt_chunk)
    EXPECT_TRUE(same_reply(whole, engine.fresh(request))) << request.prompt_chunk;
}

// Each later token was drawn in a window, and is here read again as part of a prompt, whose positions the golden holds.
TEST_F(Pictures, ALongDraftedReplyPastTheIndexersBudgetEqualsSoloAndItsOwnScores) {
  Stepper engine(backend(), toy(kSeeingToy), toy_options());
  Request request = request_with({picture(5, 3, 1), picture(3, 7, 2)}, 141, 80);
  const KeptReply plain = engine.fresh(request);
  engine.add(toy_request(toy_prompt(300, 9), 60));
  const auto drafted = engine.add(request);
  engine.drain();
  EXPECT_TRUE(same_reply(plain, drafted->reply));
  EXPECT_GT(drafted->reply.outcome.accepted, 0);
  EXPECT_GT(drafted->reply.outcome.shared_rounds, 0);

  request.prompt = joined(request.prompt, plain.ids());
  request.max_tokens = 0;
  request.score_prompt = true;
  const KeptReply scored = engine.fresh(request);
  EXPECT_FALSE(first_difference(plain.tokens, std::span(scored.prompt).last(plain.tokens.size())));
}

TEST_F(Pictures, ADraftStopsBeforeAPad) {
  struct Copier : Probe {
    void replace_drafts(std::vector<Token>& drafts) override { drafts = {5, kImagePad, kImagePad}; }
  };
  Stepper engine(backend(), toy(kSeeingToy), toy_options());
  Request request = request_with({picture(2, 2, 1)}, 7, 20);
  request.watcher = std::make_shared<Copier>();
  const Outcome outcome = engine.run(request).outcome;
  EXPECT_GT(outcome.drafted, 0);
  EXPECT_LE(outcome.drafted, outcome.rounds);
}

// The shelf holds three of these, and the tower's scratch is fixed when the engine starts.
TEST_F(Pictures, ManyOfTheLargestTakeTurnsBesideALiveStream) {
  Checkpoint checkpoint(std::string("tests/models/") + kSeeingToy);
  EngineOptions options = toy_options();
  options.picture_rows = 12;
  const std::unique_ptr<Model> model = load_for_engine(checkpoint, backend(), options);
  Stepper engine(backend(), *model, options);
  std::vector<PicturePtr> pictures(10);
  for (int index = 0; index < 10; ++index) pictures[index] = picture(3, index % 3 == 0 ? 3 : 4, index);
  const std::vector<Request> requests = {request_with(pictures, 2),
                                         request_with({pictures.rbegin(), pictures.rend()}, 3)};

  const auto live = engine.add(toy_request(toy_prompt(3, 1), 200));
  engine.step();
  const std::vector probes = {engine.add(requests[0]), engine.add(requests[1])};
  while (!live->finished) {
    const size_t before = live->tokens();
    engine.step();
    EXPECT_GT(live->tokens(), before);
  }
  engine.drain();
  Stepper roomy(backend(), toy(kSeeingToy), toy_options());
  for (size_t index = 0; index < 2; ++index)
    EXPECT_TRUE(same_reply(roomy.fresh(requests[index]), probes[index]->reply));
  EXPECT_EQ(engine.run(request_with({picture(4, 4, 1)})).outcome.error, "the model takes pictures of up to 12 rows");
}

}  // namespace
}  // namespace lockstep
