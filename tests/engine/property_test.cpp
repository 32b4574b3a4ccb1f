// Random arrivals, cancellations, pauses, edits and evictions under a tiny pool. Every reply must equal a fresh,
// plain, solo run. LOCKSTEP_FULL=1 tries many more seeds.
#include <cstdlib>
#include <random>

#include "engine/toy_engine.h"

namespace lockstep {
namespace {

class Traffic {
 public:
  static constexpr int kContext = 4 * kPageTokens;

  Traffic(Backend& backend, Model& model, uint64_t seed) : random_(seed), engine_(backend, model, options(model)) {}

  void run(int requests) {
    while (std::ssize(sent_) < requests) {
      if (below(4) == 0) {
        for (int burst = below(3); burst >= 0; --burst) send();
      }
      if (!sent_.empty()) disturb(sent_[sent_.size() - 1 - below(std::min<int>(std::ssize(sent_), 6))]);
      for (int steps = below(4); steps >= 0; --steps) engine_.step();
      ASSERT_LE(engine_.stats().cache_bytes, engine_.plan().cache_cap_bytes);
    }
    for (const Sent& sent : sent_) sent.probe->pause = false;
    engine_.drain();
    totals = engine_.stats();
    EXPECT_EQ(totals.pages_used + totals.running + totals.waiting, 0);
    for (const Sent& sent : sent_) compare(sent);
  }

  EngineStats totals;

 private:
  struct Sent {
    Request request;
    std::shared_ptr<Probe> probe;
  };

  int below(int bound) { return static_cast<int>(random_() % bound); }

  EngineOptions options(const Model& model) {
    const LayerBytes& bytes = model.info().lane_bytes;
    EngineOptions chosen = toy_options();
    chosen.context = kContext;
    chosen.pages = 4 + below(3);
    chosen.prompt_chunk = 9 + below(60);
    chosen.drafts = 2 + below(4);
    chosen.prompt_cache_gib = static_cast<double>(bytes.slot * (2 + below(6)) + bytes.page * 4) / (1 << 30);
    return chosen;
  }

  // A new chat, an earlier prompt again, an edit of one, or its next turn.
  std::vector<Token> choose_prompt() {
    const int kind = sent_.empty() ? 0 : below(5);
    if (kind == 0) return toy_prompt(1 + below(70), random_());
    const Sent& earlier = sent_[sent_.size() - 1 - below(std::min<int>(std::ssize(sent_), 5))];
    std::vector<Token> prompt = earlier.request.prompt;
    if (kind == 1) return prompt;
    if (kind > 2) prompt = joined(prompt, earlier.probe->reply.ids());
    if (kind == 2 || prompt.size() > 130) prompt.resize(1 + below(std::min<int>(std::ssize(prompt), 130)));
    return joined(prompt, toy_prompt(1 + below(12), random_()));
  }

  void send() {
    Request request = toy_request(choose_prompt(), below(3) == 0 ? 110 : below(20), random_());
    for (int length = 25; length < std::ssize(request.prompt); length += 25) request.boundaries.push_back(length);
    request.draft = below(5) > 0;
    request.cache = below(10) > 0;
    request.cache_salt = below(10) == 0 ? "other" : "";
    request.score_prompt = below(8) == 0;
    if (below(4) == 0) request.sampling.frequency_penalty = 0.4F;
    const auto probe = engine_.add(request);
    if (below(5) == 0) probe->stop_after = 1 + below(20);
    sent_.push_back({request, probe});
  }

  void disturb(const Sent& sent) {
    const int kind = below(24);
    if (kind == 0) *sent.request.cancelled = true;
    sent.probe->pause = kind == 1 || kind == 2;
  }

  void compare(const Sent& sent) {
    ASSERT_TRUE(sent.probe->finished);
    const KeptReply& reply = sent.probe->reply;
    Request request = sent.request;
    const bool cut = reply.outcome.finish == Finish::kCancelled || reply.outcome.finish == Finish::kWatcher;
    if (cut) request.max_tokens = static_cast<int>(reply.tokens.size());
    KeptReply expected = engine_.fresh(request);
    if (cut && reply.tokens.empty()) expected.prompt.resize(reply.prompt.size());
    EXPECT_TRUE(same_reply(expected, reply)) << "request " << &sent - sent_.data();
  }

  std::mt19937_64 random_;
  Stepper engine_;
  std::vector<Sent> sent_;
};

class RandomTraffic : public ToyTest {
 protected:
  static void run_seeds(const char* name) {
    const bool full = std::getenv("LOCKSTEP_FULL") != nullptr;  // NOLINT(concurrency-mt-unsafe): nothing sets it
    EngineStats sums;
    for (int seed = 0; seed < (full ? 24 : 2); ++seed) {
      SCOPED_TRACE(testing::Message() << "seed " << seed);
      PretendDevice device(backend());
      Traffic traffic(seed % 2 == 0 ? backend() : device.backend(), toy(name), seed);
      traffic.run(24);
      sums.cached_tokens += traffic.totals.cached_tokens;
      sums.set_aside += traffic.totals.set_aside;
      sums.accepted += traffic.totals.accepted;
    }
    EXPECT_GT(sums.cached_tokens, 0);
    EXPECT_GT(sums.set_aside, 0);
    EXPECT_TRUE(sums.accepted > 0 || !toy(name).info().has_mtp);
  }
};

TEST_F(RandomTraffic, ChangesNoReplyOfFlashNext) { run_seeds(kFlashToy); }
TEST_F(RandomTraffic, ChangesNoReplyOfLlama) { run_seeds(kLlamaToy); }

}  // namespace
}  // namespace lockstep
