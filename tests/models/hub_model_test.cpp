#include <nlohmann/json.hpp>

#include "models/scorer.h"
#include "models/toy_copy.h"
#include "text/chat/chat_format.h"

namespace lockstep {
namespace {

using HubModel = BackendTest;

// The golden is what tools/toy/score_hub_model.py prints.
TEST_F(HubModel, MatchesTokenizersAndTransformers) {
  if (environment("LOCKSTEP_FULL") != "1") GTEST_SKIP() << "it downloads 270 MB; set LOCKSTEP_FULL=1";
  const nlohmann::json golden = read_json("tests/models/smollm2.golden.json");
  Scorer scorer(golden["model"], *backend_);
  const Tokenizer tokenizer(scorer.checkpoint().tokenizer_json(), scorer.checkpoint().tokenizer_config_json());
  EXPECT_EQ(tokenizer.encode(golden["text"].get<std::string>()), golden["text_ids"].get<std::vector<Token>>());

  Conversation conversation;
  for (const nlohmann::json& message : golden["messages"]) {
    conversation.messages.push_back({message["role"] == "user" ? Role::kUser : Role::kAssistant, message["content"]});
  }
  const std::vector<Token> ids = golden["ids"];
  EXPECT_EQ(ChatFormat(tokenizer, scorer.checkpoint().chat_template()).prompt(conversation).tokens, ids);
  EXPECT_TRUE(within_limits(scorer.score(ids).trunk, golden["logprobs"], golden));
}

}  // namespace
}  // namespace lockstep
