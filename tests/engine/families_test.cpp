// The replies of one request give up lanes and pages to other requests, and lose no bit by it.
#include <algorithm>
#include <memory>
#include <vector>

#include "engine/toy_engine.h"

namespace lockstep {
namespace {

using Families = ToyTest;

class Family {
 public:
  Family(Stepper& engine, uint64_t id, int replies, int max_tokens) : engine_(engine) {
    for (int seed = 0; seed < replies; ++seed) {
      Request& request = requests_.emplace_back(toy_request(toy_prompt(8, id), max_tokens, seed));
      request.family = id;
      request.draft = false;
      probes_.push_back(engine.add(request));
    }
  }

  [[nodiscard]] ptrdiff_t finished() const { return std::ranges::count(probes_, true, &Probe::finished); }
  [[nodiscard]] ptrdiff_t begun() const {
    return std::ranges::count_if(probes_, [](const auto& probe) { return probe->tokens() > 0; });
  }

  void expect_lone_replies() {
    engine_.drain();
    for (size_t i = 0; i < probes_.size(); ++i) EXPECT_TRUE(same_reply(engine_.fresh(requests_[i]), probes_[i]->reply));
  }

 private:
  Stepper& engine_;
  std::vector<Request> requests_;
  std::vector<std::shared_ptr<Probe>> probes_;
};

void run_rounds(Stepper& engine, int rounds) {
  for (int round = 0; round < rounds; ++round) engine.step();
}

TEST_F(Families, YieldToLoneRequestsDownToOneLane) {
  Stepper engine(backend(), toy(), toy_options());
  Family family(engine, 1, 6, 16);
  run_rounds(engine, 4);
  ASSERT_EQ(family.begun(), 4);
  Family lone(engine, 0, 4, 6);
  run_rounds(engine, 3);
  EXPECT_EQ(lone.begun(), 3);
  EXPECT_EQ(engine.stats().set_aside, 3);
  EXPECT_EQ(family.finished(), 0);
  family.expect_lone_replies();
  lone.expect_lone_replies();
}

TEST_F(Families, YieldToEachOtherOnlyPastHalfOfTheLanes) {
  Stepper engine(backend(), toy(kQwenToy), toy_options());
  Family first(engine, 1, 4, 16);
  run_rounds(engine, 4);
  Family second(engine, 2, 4, 16);
  const Family third(engine, 3, 2, 2);
  run_rounds(engine, 5);
  EXPECT_EQ(third.finished(), 1);
  EXPECT_EQ(second.begun(), 2);  // one in the lane that the third left, which the first did not take back
  EXPECT_EQ(engine.stats().set_aside, 2);
  first.expect_lone_replies();
  second.expect_lone_replies();
}

TEST_F(Families, YieldPagesToo) {
  EngineOptions options = toy_options();
  options.context = 0;
  options.pages = 6;
  Stepper engine(backend(), toy(kLlamaToy), options);
  Family family(engine, 1, 3, 24);
  run_rounds(engine, 4);
  ASSERT_EQ(family.begun(), 3);
  const auto lone = engine.add(toy_request(toy_prompt(kPageTokens + 8, 9), 1));
  run_rounds(engine, 3);
  EXPECT_TRUE(lone->finished);
  EXPECT_EQ(family.finished(), 0);
  family.expect_lone_replies();
}

}  // namespace
}  // namespace lockstep
