#include "text/grammar/grammar.h"

#include <algorithm>
#include <exception>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "text/grammar/compiled.h"
#include "text/grammar/masks/mask_writer.h"
#include "text/grammar/schema/validator.h"

namespace lockstep {
namespace grammar {
namespace {

constexpr size_t kKeptGrammarBytes = size_t{256} << 20;
constexpr int64_t kMostCompileSteps = 400'000'000;
constexpr int64_t kMostCheckSteps = 2'000'000'000;

// Carries a checkpoint's exception past the places that take an Error for a part that cannot be enforced.
struct Interruption : std::exception, std::nested_exception {};

std::string cache_key(const GrammarSpec& spec) {
  std::string key = fmt::format("{} {} {} {} {} ", static_cast<int>(spec.answer), static_cast<int>(spec.call_form),
                                spec.call_required, spec.single_call, spec.choices.size());
  const auto add = [&](std::string_view text) { key += fmt::format("{}:{}", text.size(), text); };
  add(spec.source);
  for (const std::string& choice : spec.choices) add(choice);
  for (const CallRule& rule : spec.calls) {
    add(rule.tool.name);
    add(rule.strict ? "strict " + rule.tool.parameters : "");
  }
  return key;
}

std::shared_ptr<const Mask> first_mask_of(const Grammar& compiled, Effort& effort) {
  const Vocabulary& vocabulary = compiled.tables->vocabulary;
  Machine machine(compiled.rules.program, effort);
  Mask mask(vocabulary.with_text.size());
  MaskWriter(machine, vocabulary, compiled.tables->texts, effort).write(machine.start(), mask);
  if (std::ranges::count(mask, 0U) == std::ssize(mask)) fail("the grammar cannot be enforced: no answer fits it");
  return std::make_shared<const Mask>(std::move(mask));
}

std::optional<std::string> misfit_in(const Schema& schema, std::string_view json) {
  try {
    const Json value = parse_exact(json, kDeepestValue);
    Effort effort(kMostCheckSteps);
    Validator validator(effort);
    if (validator.fits(schema.root(), value)) return std::nullopt;
    return fmt::format("the reply breaks {} of {}", validator.fault(), schema.owner());
  } catch (const Error& error) {
    return fmt::format("the reply could not be checked against {}: {}", schema.owner(), error.what());
  }
}

}  // namespace
}  // namespace grammar

struct GrammarCompiler::Parts {
  const Tokenizer* tokenizer;
  int vocabulary;
  std::vector<Token> end_tokens;
  std::once_flag started;
  std::shared_ptr<grammar::TokenTables> tables;
  Recent<Grammar> recent{grammar::kKeptGrammarBytes};
};

GrammarCompiler::GrammarCompiler(const Tokenizer& tokenizer, int vocabulary, std::vector<Token> end_tokens)
    : parts_(new Parts{&tokenizer, vocabulary, std::move(end_tokens)}) {}
GrammarCompiler::GrammarCompiler(GrammarCompiler&&) noexcept = default;
GrammarCompiler& GrammarCompiler::operator=(GrammarCompiler&&) noexcept = default;
GrammarCompiler::~GrammarCompiler() = default;

std::shared_ptr<const Grammar> GrammarCompiler::compile(const GrammarSpec& spec,
                                                        const std::function<void()>& checkpoint) const {
  std::string key = grammar::cache_key(spec);
  if (auto kept = parts_->recent.find(key)) return kept;
  if (parts_->end_tokens.empty()) fail("structured output needs an end token, and this checkpoint names none");
  std::call_once(parts_->started, [&] {
    parts_->tables = std::make_shared<grammar::TokenTables>(*parts_->tokenizer, parts_->vocabulary, parts_->end_tokens);
  });
  grammar::Effort effort(grammar::kMostCompileSteps, [&] {
    try {
      if (checkpoint) checkpoint();
    } catch (...) {
      throw grammar::Interruption();
    }
  });
  try {
    auto made = std::make_shared<Grammar>(Grammar{grammar::reply_rules(spec, effort), parts_->tables});
    made->is_heavy = made->rules.program.is_heavy();
    made->first_mask = grammar::first_mask_of(*made, effort);
    parts_->recent.keep(std::move(key), made);
    return made;
  } catch (const grammar::Interruption& interruption) {
    interruption.rethrow_nested();
  } catch (const grammar::TooMuchWork& error) {
    fail("the grammar cannot be enforced: {}", error.what());
  }
}

std::optional<std::string> misfit(const Grammar& compiled, std::string_view answer, std::span<const ToolCall> calls) {
  const grammar::ReplyRules& rules = compiled.rules;
  const grammar::ReplyRule& reply = rules.program.reply;
  if (calls.empty() && rules.answer_schema) return grammar::misfit_in(*rules.answer_schema, answer);
  if (calls.empty() && !reply.has_prose && reply.plain_answer == grammar::kNone) return "the reply calls no tool";
  for (const ToolCall& call : calls) {
    // A regex or a choice may itself spell a call.
    if (reply.plain_answer != grammar::kNone && !rules.tool_schemas.contains(call.name)) continue;
    std::optional<std::string> fault = fmt::format("the reply calls {}, which it may not", call.name);
    for (auto [tool, end] = rules.tool_schemas.equal_range(call.name); fault && tool != end; ++tool) {
      fault = tool->second ? grammar::misfit_in(*tool->second, call.arguments) : std::nullopt;
    }
    if (fault) return fault;
  }
  return std::nullopt;
}

}  // namespace lockstep
