#include "engine/toy_engine.h"

namespace lockstep {
namespace {

class Cache : public ToyTest {
 protected:
  // Runs the request, compares it with a fresh run, and returns its cached tokens.
  static int resumed(Stepper& engine, const Request& request) {
    const KeptReply reply = engine.run(request);
    EXPECT_TRUE(same_reply(engine.fresh(request), reply));
    return reply.outcome.cached_tokens;
  }

  static double gib_of(size_t slots, size_t pages) {
    const LayerBytes& bytes = toy().info().lane_bytes;
    return static_cast<double>(slots * bytes.slot + pages * bytes.page) / (1 << 30);
  }
};

TEST_F(Cache, KeepsAllButTheLastTokenOfAPrompt) {
  for (const char* name : {kFlashToy, kLlamaToy}) {
    Stepper engine(backend(), toy(name), toy_options());
    for (const int size : {1, 2, 64, 65, 67}) {
      const Request request = toy_request(toy_prompt(size, size), size == 65 ? 0 : 5, size);
      EXPECT_EQ(engine.run(request).outcome.cached_tokens, 0);
      EXPECT_EQ(resumed(engine, request), size - 1) << name;
    }
  }
}

TEST_F(Cache, ReadsOnlyWhatIsNewInTwentyTurnsAndAnEdit) {
  Stepper engine(backend(), toy(), toy_options());
  Request turn = toy_request(toy_prompt(30, 1), 6, 1);
  turn.boundaries = {20, 28};
  int known = 0;
  for (int count = 0; count < 20; ++count) {
    const KeptReply reply = engine.run(turn);
    EXPECT_EQ(reply.outcome.cached_tokens, known) << "turn " << count;
    if (count == 19) {
      EXPECT_TRUE(same_reply(engine.fresh(turn), reply));
      break;
    }
    turn.prompt = joined(turn.prompt, reply.ids());
    const auto size = static_cast<int>(turn.prompt.size());
    known = size - 1;
    turn.prompt = joined(turn.prompt, toy_prompt(9, 100 + count));
    turn.boundaries.insert(turn.boundaries.end(), {size + 1, size + 7});
  }
  turn.prompt[turn.prompt.size() - 4] ^= 1;
  EXPECT_EQ(resumed(engine, turn), turn.boundaries[turn.boundaries.size() - 2]);

  Request new_chat = toy_request(joined({turn.prompt.begin(), turn.prompt.begin() + 22}, toy_prompt(9, 2)), 4);
  EXPECT_EQ(resumed(engine, new_chat), 20);
}

TEST_F(Cache, ResumesFromTheLastPromptWhenTheReplyIsRenderedOtherwise) {
  Stepper engine(backend(), toy(), toy_options());
  const Request first = toy_request(toy_prompt(40, 1), 6);
  const Token other = engine.run(first).tokens[0].token ^ 1;
  EXPECT_EQ(resumed(engine, toy_request(joined(first.prompt, std::vector{other, other}), 4)), 39);
}

TEST_F(Cache, LearnsWherePromptsBranch) {
  Stepper engine(backend(), toy(), toy_options());
  const auto branch = [](int seed) { return toy_request(joined(toy_prompt(70, 1), std::vector{seed, 1, 2}), 3); };
  engine.run(branch(1));
  EXPECT_EQ(engine.run(branch(2)).outcome.cached_tokens, 0);
  EXPECT_EQ(resumed(engine, branch(3)), 70);
}

TEST_F(Cache, TakesSnapshotsAtIntervalsInALongPrompt) {
  EngineOptions options = toy_options();
  options.context = 1400;
  options.prompt_chunk = 200;
  Stepper engine(backend(), toy(kQwenToy), options);
  Request request = toy_request(toy_prompt(1300, 1), 2);
  engine.run(request);
  request.prompt.resize(1100);
  EXPECT_EQ(resumed(engine, request), 1024);
}

TEST_F(Cache, ResumesAnywhereWithoutRecurrentState) {
  Stepper engine(backend(), toy(kLlamaToy), toy_options());
  Request request = toy_request(toy_prompt(150, 1), 5);
  engine.run(request);
  request.prompt[101] ^= 1;
  EXPECT_EQ(resumed(engine, request), 101);
}

TEST_F(Cache, ReadsACommonPrefixOnceAndSharesItsPages) {
  Stepper engine(backend(), toy(), toy_options());
  std::vector<Request> requests;
  std::vector<std::shared_ptr<Probe>> probes;
  for (int seed = 0; seed < 4; ++seed) {
    requests.push_back(toy_request(joined(toy_prompt(131, 1), std::vector{seed, seed, seed}), 8, seed));
    probes.push_back(engine.add(requests.back()));
  }
  int most_pages = 0;
  while (engine.step()) most_pages = std::max(most_pages, engine.stats().pages_used);
  EXPECT_EQ(most_pages, 2 + 4);
  for (int seed = 0; seed < 4; ++seed) {
    EXPECT_EQ(probes[seed]->reply.outcome.cached_tokens, seed == 0 ? 0 : 131);
    EXPECT_TRUE(same_reply(engine.fresh(requests[seed]), probes[seed]->reply));
  }
}

TEST_F(Cache, ReadsTheShortPromptOfSeveralChoicesOnce) {
  Stepper engine(backend(), toy(), toy_options());
  std::vector<std::shared_ptr<Probe>> choices;
  for (int seed = 1; seed < 12; seed += 2) choices.push_back(engine.add(toy_request(toy_prompt(6, 1), 5, seed)));
  engine.drain();
  EXPECT_EQ(engine.stats().cached_tokens, 5 * 5);
  EXPECT_TRUE(same_reply(engine.fresh(toy_request(toy_prompt(6, 1), 5, 11)), choices.back()->reply));
}

TEST_F(Cache, ServesATurnThatArrivesBeforeTheLastIsPutAway) {
  Stepper engine(backend(), toy(), toy_options());
  Request first = toy_request(toy_prompt(10, 1), 7);
  const KeptReply plain = engine.fresh(first);
  const auto probe = std::make_shared<Probe>();
  probe->feed(plain.ids(), 3);
  first.watcher = probe;
  engine.add(first);
  while (!probe->finished) engine.step();
  ASSERT_GT(engine.stats().pages_used, 0) << "its last rows must be pending";
  EXPECT_EQ(resumed(engine, toy_request(joined(joined(first.prompt, plain.ids()), toy_prompt(2, 2)), 3)), 16);
}

TEST_F(Cache, IsPassedByScoringSaltsAndRequestsThatOptOut) {
  Stepper engine(backend(), toy(), toy_options());
  Request request = toy_request(toy_prompt(40, 1), 2);
  request.cache = false;
  engine.run(request);
  EXPECT_EQ(engine.stats().cache_bytes, 0);
  request.cache = true;
  engine.run(request);

  Request changed = request;
  changed.cache = false;
  EXPECT_EQ(engine.run(changed).outcome.cached_tokens, 0);
  changed = request;
  changed.cache_salt = "another";
  EXPECT_EQ(engine.run(changed).outcome.cached_tokens, 0);
  EXPECT_EQ(engine.run(changed).outcome.cached_tokens, 39);
  request.score_prompt = true;
  EXPECT_EQ(engine.run(request).prompt.size(), 39);
}

TEST_F(Cache, EvictsTheLeastRecentlyUsed) {
  EngineOptions options = toy_options();
  options.prompt_cache_gib = gib_of(4, 3);
  Stepper engine(backend(), toy(), options);
  ASSERT_EQ(engine.plan().snapshots(), 3);
  const auto cached = [&](int seed) { return engine.run(toy_request(toy_prompt(5, seed), 0)).outcome.cached_tokens; };
  for (const int seed : {1, 2, 3, 1, 4}) cached(seed);
  EXPECT_EQ(cached(1) + cached(3) + cached(4), 12);
  EXPECT_EQ(cached(2), 0);
}

TEST_F(Cache, StaysUnderItsCapThroughThreeHundredChats) {
  EngineOptions options = toy_options();
  options.prompt_cache_gib = gib_of(1, 5);
  Stepper engine(backend(), toy(), options);
  const Request larger_than_the_cap = toy_request(toy_prompt(330, 1), 2);
  for (int chat = 0; chat < 300; ++chat) {
    engine.run(toy_request(toy_prompt(2, chat), 0));
    if (chat == 150) {
      const size_t before = engine.stats().cache_bytes;
      EXPECT_EQ(engine.run(larger_than_the_cap).tokens.size(), 2);
      EXPECT_EQ(engine.stats().cache_bytes, before);
    }
    ASSERT_GT(engine.stats().cache_bytes, 0);
    ASSERT_LE(engine.stats().cache_bytes, engine.plan().cache_cap_bytes);
  }
  EXPECT_EQ(engine.stats().pages_used, 0);
}

}  // namespace
}  // namespace lockstep
