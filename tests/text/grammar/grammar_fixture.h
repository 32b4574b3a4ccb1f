#pragma once

#include <gmock/gmock.h>

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "text/grammar/grammar.h"
#include "text/reply/reply_parser.h"
#include "text/toy_text.h"

namespace lockstep {

class Grammars : public testing::Test {
 protected:
  using Answer = GrammarSpec::Answer;
  using Texts = std::vector<std::string>;

  static const Tokenizer& tokenizer() { return toy_tokenizer(); }
  static int vocabulary() { return tokenizer().size() + 40; }
  static Token end_token() { return tokenizer().find("<|im_end|>").value(); }

  static std::vector<Token> allowed(GrammarMatcher& matcher) {
    std::vector<uint32_t> mask(ceil_div(vocabulary(), 32), ~0U);
    matcher.fill_mask(mask);
    std::vector<Token> tokens;
    for (Token token = 0; token < vocabulary(); ++token) {
      if (((mask[token / 32] >> (token % 32)) & 1U) != 0) tokens.push_back(token);
    }
    return tokens;
  }

  // On the way, each mask must agree with `accept`, and at the end the reply must be read back as valid.
  [[nodiscard]] bool passes(const GrammarSpec& spec, const std::string& text) const {
    GrammarMatcher matcher(compiler_.compile(spec));
    for (const Token token : tokenizer().encode(text)) {
      const bool in_mask = std::ranges::binary_search(allowed(matcher), token);
      EXPECT_EQ(matcher.accept(token), in_mask) << text;
      if (!in_mask) return false;
    }
    EXPECT_EQ(std::ranges::binary_search(allowed(matcher), end_token()), matcher.may_end()) << text;
    if (!matcher.may_end()) return false;
    ReplyOptions options;
    for (const CallRule& call : spec.calls) options.tools.push_back(call.tool);
    ReplyParser parser(tokenizer(), options);
    for (const Token token : tokenizer().encode(text)) parser.push(token);
    parser.finish(false);
    EXPECT_EQ(misfit(*compiler_.compile(spec), parser.reply().content, parser.reply().tool_calls), std::nullopt)
        << text;
    return true;
  }

  void expect(const GrammarSpec& spec, const Texts& good, const Texts& bad) const {
    for (const std::string& text : good) EXPECT_TRUE(passes(spec, text)) << spec.source << "\n" << text;
    for (const std::string& text : bad) EXPECT_FALSE(passes(spec, text)) << spec.source << "\n" << text;
  }
  void expect_schema(const std::string& schema, const Texts& good, const Texts& bad) const {
    expect({Answer::kJsonSchema, schema}, good, bad);
  }

  [[nodiscard]] std::string refusal(const GrammarSpec& spec) const {
    try {
      return compiler_.compile(spec) ? "compiled" : "null";
    } catch (const Error& error) {
      return error.what();
    }
  }

  // Whether a token can follow `text`, or it can end.
  [[nodiscard]] bool starts(const GrammarSpec& spec, const std::string& text) const {
    GrammarMatcher matcher(compiler_.compile(spec));
    if (!std::ranges::all_of(tokenizer().encode(text), [&](Token token) { return matcher.accept(token); }))
      return false;
    EXPECT_FALSE(allowed(matcher).empty()) << "a dead end after " << text;
    return true;
  }

  static size_t letters_in(const std::string& text) {
    return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
  }

  static GrammarSpec required(std::vector<CallRule> calls, CallForm form = CallForm::kXml) {
    return {.calls = std::move(calls), .call_form = form, .call_required = true};
  }
  static std::string xml(const std::string& name, const std::vector<std::pair<std::string, std::string>>& arguments) {
    std::string text = "<tool_call>\n<function=" + name + ">\n";
    for (const auto& [key, value] : arguments) text += fmt::format("<parameter={}>\n{}\n</parameter>\n", key, value);
    return text + "</function>\n</tool_call>";
  }

  const GrammarCompiler compiler_{tokenizer(), vocabulary(), {end_token()}};
};

// `pattern` with each number under `count`, joined by commas.
inline std::string numbered(int count, std::string_view pattern) {
  std::string text;
  for (int i = 0; i < count; ++i) text += (i > 0 ? ", " : "") + fmt::format(fmt::runtime(pattern), i);
  return text;
}

inline std::string object_of(int properties, const std::string& schema = "true", const std::string& more = "") {
  return "{" + more + R"("properties": {)" + numbered(properties, R"("p{0}": )" + schema) + "}}";
}

}  // namespace lockstep
