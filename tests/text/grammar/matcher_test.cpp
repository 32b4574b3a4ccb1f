#include <nlohmann/json.hpp>
#include <random>

#include "text/grammar/grammar_fixture.h"

namespace lockstep {
namespace {

TEST_F(Grammars, RollbackRestoresTheMask) {
  GrammarMatcher matcher(compiler_.compile({Answer::kJsonObject}));
  const std::vector<Token> tokens = tokenizer().encode(R"({"a": [1, "b"]})");
  std::vector<std::vector<Token>> masks;
  for (const Token token : tokens) {
    masks.push_back(allowed(matcher));
    ASSERT_TRUE(matcher.accept(token));
  }
  EXPECT_TRUE(matcher.may_end());
  for (const Token token : {end_token(), tokens[0], vocabulary() - 1}) EXPECT_FALSE(matcher.accept(token));
  for (; !masks.empty(); masks.pop_back()) {
    matcher.rollback(1);
    EXPECT_EQ(allowed(matcher), masks.back());
  }
}

TEST_F(Grammars, RandomWalksEndInValidJson) {
  const auto grammar = compiler_.compile({Answer::kJsonSchema, R"({"required": ["name", "n"], "type": "object",
      "additionalProperties": false, "properties": {
      "name": {"type": "string", "minLength": 2, "maxLength": 9}, "n": {"type": "integer", "minimum": -7, "maximum": 300},
      "text": {"type": "string"}, "code": {"type": "string", "pattern": "^.{3}$"}}})"});
  std::mt19937 random(1);
  for (int walk = 0; walk < 60; ++walk) {
    GrammarMatcher matcher(grammar);
    std::string text;
    while (!matcher.may_end()) {
      const std::vector<Token> tokens = allowed(matcher);
      ASSERT_FALSE(tokens.empty()) << text;
      const Token token = tokens[random() % tokens.size()];
      ASSERT_TRUE(matcher.accept(token));
      text += tokenizer().bytes(token);
    }
    const auto value = nlohmann::json::parse(text, nullptr, false);
    ASSERT_TRUE(value.is_object()) << text;
    const size_t letters = letters_in(value["name"]);
    EXPECT_TRUE(letters >= 2 && letters <= 9 && value["n"] >= -7 && value["n"] <= 300) << text;
  }
}

TEST_F(Grammars, RejectedDraftsLeaveNoTraceEvenAtALengthLimit) {
  const auto grammar = compiler_.compile(
      {Answer::kJsonSchema, R"({"type": "array", "items": {"type": "string", "maxLength": 40}, "minItems": 3})"});
  GrammarMatcher plain(grammar);
  GrammarMatcher drafted(grammar);
  std::mt19937 random(2);
  const auto step = [&](GrammarMatcher& matcher) {
    const std::vector<Token> tokens = allowed(matcher);
    return tokens[random() % tokens.size()];
  };
  std::string text;
  while (!plain.may_end()) {
    int drafts = 0;
    while (drafts < 4 && drafted.accept(step(drafted))) ++drafts;
    drafted.rollback(drafts);
    ASSERT_EQ(allowed(drafted), allowed(plain)) << text;
    const Token token = step(plain);
    ASSERT_TRUE(plain.accept(token) && drafted.accept(token));
    text += tokenizer().bytes(token);
  }
  size_t longest = 0;
  for (const std::string item : nlohmann::json::parse(text)) longest = std::max(longest, letters_in(item));
  EXPECT_EQ(longest, 40);
}

TEST_F(Grammars, PreparedMasksAreTheMasksOfPlainSteps) {
  const std::string many = numbered(40, R"({{"properties": {{"k{0}": {{"type": "string"}}}}, "type": "object"}})");
  const auto heavy = compiler_.compile({Answer::kJsonSchema, R"({"anyOf": [)" + many + "]}"});
  GrammarMatcher plain(heavy);
  GrammarMatcher prepared(heavy);
  int slow = 0;
  const std::vector<Token> tokens = tokenizer().encode(R"({"k1": "the story", "k22": [1], "k3": "a"})");
  for (size_t at = 0; at < tokens.size(); ++at) {
    ASSERT_TRUE(plain.accept(tokens[at]) && prepared.accept(tokens[at]));
    if (!prepared.prepare_quickly()) {
      prepared.prepare_in_background();
      ++slow;
    }
    int drafts = 0;
    while (at + drafts + 1 < tokens.size()) {
      ++drafts;
      if (!prepared.accept(tokens[at + drafts]) || !prepared.prepare_quickly()) break;
    }
    prepared.rollback(drafts);
    EXPECT_FALSE(prepared.is_preparing());
    ASSERT_EQ(allowed(prepared), allowed(plain)) << at;
  }
  EXPECT_GT(slow, 0);
}

TEST_F(Grammars, ACheckpointEndsACompileAndNothingIsKept) {
  const GrammarSpec spec{Answer::kJsonSchema,
                         R"({"anyOf": [{"type": "string", "pattern": "^(a{1,99}b){1,99}$"}, {"type": "integer"}]})"};
  EXPECT_TRUE(is_refused([&] { (void)compiler_.compile(spec, [] { fail("the client has left"); }); }, "has left"));
  expect(spec, {R"("ab")"}, {R"("b")"});
}

TEST_F(Grammars, AreCompiledOnce) {
  const auto first = compiler_.compile({Answer::kRegex, "a+"});
  EXPECT_NE(compiler_.compile({Answer::kChoices, "", {"a+"}}), first);
  EXPECT_EQ(compiler_.compile({Answer::kRegex, "a+"}), first);
}

}  // namespace
}  // namespace lockstep
