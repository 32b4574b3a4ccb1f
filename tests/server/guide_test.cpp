#include "server/guide.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "checkpoint/checkpoint.h"

namespace lockstep {
namespace {

class GuideTest : public testing::Test {
 protected:
  using Mask = std::vector<uint32_t>;

  [[nodiscard]] GuideRules answering(const std::string& regex) const {
    return {.grammar = compiler_.compile({.answer = GrammarSpec::Answer::kRegex, .source = regex}),
            .stop_tokens = toy_.stop_ids()};
  }

  [[nodiscard]] Mask masks(Guide& guide, std::span<const Token> drafts = {}) const {
    Mask rows((drafts.size() + 1) * static_cast<size_t>((tokenizer_.size() + 31) / 32), ~0U);
    guide.fill_masks(drafts, rows);
    return rows;
  }

  [[nodiscard]] bool allows(Guide& guide, std::string_view text) const {
    const auto token = static_cast<size_t>(*tokenizer_.find(text));
    return (masks(guide)[token / 32] >> (token % 32) & 1) != 0;
  }

  void advance(Guide& guide, std::string_view text) const {
    for (const Token token : tokenizer_.encode(text)) ASSERT_TRUE(guide.advance(token)) << text;
  }

  Checkpoint toy_{"tests/models/qwen3.5"};
  Tokenizer tokenizer_{toy_.tokenizer_json(), toy_.tokenizer_config_json()};
  GrammarCompiler compiler_{tokenizer_, tokenizer_.size(), toy_.stop_ids()};
};

TEST_F(GuideTest, EveryWindowHasTheMasksOfSingleSteps) {
  GuideRules rules = answering("[0-9]{3}");
  rules.in_reasoning = true;
  const std::vector<Token> reply = tokenizer_.encode("I add.\n</think>\n\n123");
  for (size_t start = 0; start < reply.size(); ++start) {
    Guide guide(tokenizer_, rules);
    for (size_t i = 0; i < start; ++i) ASSERT_TRUE(guide.advance(reply[i]));
    const auto drafts = std::span(reply).subspan(start);
    ASSERT_EQ(guide.allowed_drafts(drafts), drafts.size());
    const Mask window = masks(guide, drafts);

    Mask steps = masks(guide);
    for (const Token token : drafts) {
      ASSERT_TRUE(guide.advance(token));
      std::ranges::copy(masks(guide), std::back_inserter(steps));
    }
    EXPECT_EQ(window, steps) << "from token " << start;
  }
}

TEST_F(GuideTest, TheGrammarStartsAfterTheReasoningAndCannotBeEscaped) {
  GuideRules rules = answering("[0-9]");
  rules.in_reasoning = true;
  Guide guide(tokenizer_, rules);
  EXPECT_TRUE(allows(guide, "x"));
  EXPECT_TRUE(guide.is_owed_answer());
  EXPECT_FALSE(allows(guide, "<tool_call>"));
  EXPECT_EQ(guide.allowed_drafts(tokenizer_.encode("x</think>\n\nx1")), tokenizer_.encode("x</think>\n\n").size());
  advance(guide, "x</think>\n\n7");
  EXPECT_TRUE(allows(guide, "<|im_end|>"));
  EXPECT_FALSE(allows(guide, "7"));
}

TEST_F(GuideTest, AModelThatOpensItsOwnReasoningMayDoSoOnlyAtFirst) {
  GuideRules rules = answering("[0-9]+");
  rules.may_open_reasoning = true;
  Guide answers(tokenizer_, rules);
  EXPECT_TRUE(allows(answers, "<think>"));
  EXPECT_FALSE(allows(answers, "x"));
  advance(answers, "1");
  EXPECT_FALSE(allows(answers, "<think>"));
  Guide thinks(tokenizer_, rules);
  advance(thinks, "<think>x</think>\n\n1");
}

TEST_F(GuideTest, ASpentBudgetClosesTheReasoningOnALineOfItsOwn) {
  const GuideRules rules{.thinking_budget = 2, .in_reasoning = true};
  Guide mid_line(tokenizer_, rules);
  advance(mid_line, "12");
  EXPECT_FALSE(allows(mid_line, "3"));
  EXPECT_FALSE(allows(mid_line, "</think>"));
  advance(mid_line, "\n</think>\n\nanything");
  Guide at_line_start(tokenizer_, rules);
  advance(at_line_start, "1\n");
  EXPECT_FALSE(allows(at_line_start, "\n"));
  EXPECT_TRUE(allows(at_line_start, "</think>"));
}

TEST_F(GuideTest, AnEndInsideTheReasoningClosesItAndIsBarredUntilTheAnswerShows) {
  Guide guide(tokenizer_, {.in_reasoning = true, .stop_tokens = toy_.stop_ids()});
  advance(guide, "12");
  ASSERT_TRUE(guide.is_owed_answer());
  guide.insist_on_answer();
  EXPECT_FALSE(allows(guide, "3"));
  advance(guide, "\n</think>\n\n");
  advance(guide, " <|im_start|>");
  EXPECT_FALSE(allows(guide, "<|im_end|>"));
  advance(guide, "3");
  EXPECT_TRUE(allows(guide, "<|im_end|>"));
  EXPECT_FALSE(guide.is_owed_answer());
}

TEST_F(GuideTest, AModelThatClosesItsOwnReasoningMaySayNothing) {
  Guide guide(tokenizer_, {.in_reasoning = true, .stop_tokens = toy_.stop_ids()});
  advance(guide, "12\n</think>\n\n");
  EXPECT_FALSE(guide.is_owed_answer());
}

}  // namespace
}  // namespace lockstep
