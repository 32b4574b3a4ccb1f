#include <nlohmann/json.hpp>

#include "models/scorer.h"
#include "models/toy_copy.h"
#include "text/chat/chat_format.h"

namespace lockstep {
namespace {

class Golden : public BackendTest, public testing::WithParamInterface<const char*> {
 protected:
  static nlohmann::json golden() { return read_json(toy_folder(GetParam()) + "/golden.json"); }
};
class TrainedGolden : public Golden {};
class ChainGolden : public Golden {};

TEST_P(Golden, LogprobsAreWithinTheLimits) {
  const nlohmann::json cases = golden()["scores"];
  ASSERT_FALSE(cases.empty());
  for (const nlohmann::json& entry : cases) {
    const ToyCopy toy(GetParam());
    toy.override_text_config(entry["text_config"]);
    const Scores scores = Scorer(toy.path(), *backend_).score(entry["ids"].get<std::vector<Token>>());
    const std::string name = entry["name"];
    EXPECT_TRUE(within_limits(scores.trunk, entry["logprobs"], entry)) << name;
    ASSERT_EQ(!scores.mtp.empty(), entry.contains("draft_logprobs"));
    EXPECT_TRUE(scores.mtp.empty() || within_limits(scores.mtp, entry["draft_logprobs"], entry, "draft_")) << name;
  }
}

TEST_P(TrainedGolden, GreedyRepliesAreEqual) {
  const nlohmann::json chats = golden()["chats"];
  Scorer scorer(toy_folder(GetParam()), *backend_);
  ASSERT_FALSE(chats.empty());
  for (const nlohmann::json& chat : chats) {
    EXPECT_EQ(scorer.greedy_reply(chat["prompt_ids"], 300), chat["reply_ids"].get<std::vector<Token>>())
        << chat["reply"];
  }
}

TEST_P(TrainedGolden, PromptIdsAreEqual) {
  const Checkpoint checkpoint(toy_folder(GetParam()));
  const Tokenizer tokenizer(checkpoint.tokenizer_json(), checkpoint.tokenizer_config_json());
  const ChatFormat format(tokenizer, checkpoint.chat_template());
  // A schema's keys are rendered in their order.
  const auto file = nlohmann::ordered_json::parse(read_text(toy_folder(GetParam()) + "/golden.json"));
  for (const auto& chat : file["chats"]) {
    Conversation conversation{.messages = {{.content = chat["messages"][0]["content"]}},
                              .thinking = chat["enable_thinking"].get<bool>()};
    for (const auto& tool : chat["tools"]) {
      const auto& function = tool["function"];
      conversation.tools.push_back({function["name"], function["description"], function["parameters"].dump()});
    }
    EXPECT_EQ(format.prompt(conversation).tokens, chat["prompt_ids"].get<std::vector<Token>>());
  }
}

TEST_P(ChainGolden, DraftsPastTheFirstAreWithinTheLimit) {
  const nlohmann::json file = golden();
  const nlohmann::json& chains = file["chains"];
  const std::vector<Token> ids = file["scores"][0]["ids"];
  Scorer scorer(toy_folder(GetParam()), *backend_);
  std::vector<double> found;
  for (const size_t length : chains["lengths"]) {
    const std::vector<double> chain =
        scorer.score_chain(std::span(ids).first(length), std::span(ids).subspan(length, 3));
    found.insert(found.end(), chain.begin(), chain.end());
  }
  EXPECT_TRUE(within_limits(found, chains["logprobs"], chains));
}

TEST(GoldenLimits, CatchOneBadTokenThatTheMeanHides) {
  const nlohmann::json golden = read_json(toy_folder("tiny-llama") + "/golden.json")["scores"][0];
  const std::vector<double> wanted = golden["logprobs"];
  std::vector<double> found = wanted;
  EXPECT_TRUE(within_limits(found, wanted, golden));
  found[7] -= golden["limit"].get<double>() * static_cast<double>(found.size()) / 2;
  EXPECT_FALSE(within_limits(found, wanted, golden));
}

std::string toy_test_name(const testing::TestParamInfo<const char*>& info) {
  std::string name = info.param;
  std::ranges::replace_if(
      name, [](char letter) { return letter == '-' || letter == '.'; }, '_');
  return name;
}

INSTANTIATE_TEST_SUITE_P(Toys, Golden,
                         testing::Values("flash-next", "qwen3.5", "tiny-flash-next", "tiny-llama", "tiny-qwen3",
                                         "tiny-qwen3.5-moe"),
                         toy_test_name);
INSTANTIATE_TEST_SUITE_P(Toys, TrainedGolden, testing::Values("flash-next", "qwen3.5"), toy_test_name);
INSTANTIATE_TEST_SUITE_P(Toys, ChainGolden, testing::Values("tiny-flash-next", "tiny-qwen3.5-moe"), toy_test_name);

using NgramGuess = BackendTest;

TEST_F(NgramGuess, ChangesNoScoreWhetherRightOrWrong) {
  const std::vector<Token> ids = read_json(toy_folder("tiny-flash-next") + "/golden.json")["scores"][0]["ids"];
  Scorer scorer(toy_folder("tiny-flash-next"), *backend_);
  const std::vector<double> plain = scorer.score(ids).trunk;
  EXPECT_EQ(scorer.score(ids, ids).trunk, plain);
  EXPECT_EQ(scorer.score(ids, std::span(ids).first(250)).trunk, plain);
  EXPECT_EQ(scorer.score(std::span(ids).first(251), ids).trunk, std::vector(plain.begin(), plain.begin() + 250));
  for (const int spoiled : {0, Scorer::kChunkRows - 2, Scorer::kChunkRows - 1, Scorer::kChunkRows, 333}) {
    std::vector<Token> guess = ids;
    guess[spoiled] ^= 1;
    EXPECT_EQ(scorer.score(ids, guess).trunk, plain) << "a wrong guess at " << spoiled;
  }
}

}  // namespace
}  // namespace lockstep
