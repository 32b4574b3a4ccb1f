// Sections: the kind of grammar, its source, and bytes that choose a walk through it.
#include "fuzz/fuzz.h"
#include "text/grammar/grammar.h"
#include "text/reply/reply_parser.h"
#include "text/toy_text.h"

namespace lockstep {
namespace {

constexpr size_t kMostFuzzedTokens = 96;
constexpr int kMostFuzzedCheckpoints = 100;  // a sixteenth of the work that a request may ask for

GrammarSpec fuzzed_spec(std::string_view kind, const std::string& source) {
  if (kind == "regex") return {GrammarSpec::Answer::kRegex, source};
  if (kind == "gbnf") return {GrammarSpec::Answer::kGbnf, source};
  if (kind != "xml" && kind != "json" && kind != "prose") return {GrammarSpec::Answer::kJsonSchema, source};
  return {.calls = {{{"f", "", source}, true}},
          .call_form = kind == "json" ? CallForm::kJson : CallForm::kXml,
          .call_required = kind != "prose"};
}

// Those that the mask allows, once it is known that a step would take just the same.
std::vector<Token> next_tokens(GrammarMatcher& matcher, std::string_view text) {
  std::vector<uint32_t> mask(ceil_div(toy_tokenizer().size(), 32));
  matcher.fill_mask(mask);
  std::vector<Token> tokens;
  for (Token token = 0; token < toy_tokenizer().size(); ++token) {
    if (toy_tokenizer().is_special(token)) continue;
    const bool is_taken = matcher.accept(token);
    require(is_taken == ((mask[token / 32] >> (token % 32) & 1U) != 0), "a mask and a step agree", text);
    if (!is_taken) continue;
    matcher.rollback(1);
    tokens.push_back(token);
  }
  return tokens;
}

}  // namespace

void fuzz_grammars(std::string_view input) {
  const Tokenizer& tokenizer = toy_tokenizer();
  const auto [kind, source, choices] = sections_of<3>(input);
  const GrammarSpec spec = fuzzed_spec(kind, valid_utf8(source));
  const GrammarCompiler compiler(tokenizer, tokenizer.size(), {tokenizer.find("<|im_end|>").value()});
  int checkpoints = 0;
  const auto compiled = unless_refused([&] {
    return compiler.compile(spec, [&] {
      if (++checkpoints > kMostFuzzedCheckpoints) fail("it is too slow to fuzz");
    });
  });
  if (!compiled) return;

  ReplyOptions options;
  for (const CallRule& call : spec.calls) options.tools.push_back(call.tool);
  ReplyParser parser(tokenizer, options);
  GrammarMatcher matcher(*compiled);
  std::string text;
  // A byte stands for itself where it may, and else picks one of the tokens that may come.
  for (const char choice : choices.substr(0, kMostFuzzedTokens)) {
    const auto tokens = unless_refused([&] { return next_tokens(matcher, text); });
    if (!tokens) return;
    require(!tokens->empty() || matcher.may_end(), "a reply can always go on or end", text);
    if (tokens->empty()) break;
    Token token = tokenizer.find({&choice, 1}).value();
    if (!std::ranges::binary_search(*tokens, token))
      token = (*tokens)[static_cast<uint8_t>(choice) * tokens->size() / 256];
    matcher.accept(token);
    parser.push(token);
    text += tokenizer.bytes(token);
  }
  if (!matcher.may_end() || kind == "prose") return;
  parser.finish(false);
  const auto fault = misfit(**compiled, parser.reply().content, parser.reply().tool_calls);
  require(!fault, "a finished reply fits its schema", fault.value_or("") + "\n" + text);
}

}  // namespace lockstep
