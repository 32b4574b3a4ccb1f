// Structured output: which tokens may come next, so that a reply fits a schema, a pattern or the shape of a tool call.
// A grammar covers what follows the reasoning.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/numbers.h"
#include "text/chat/conversation.h"
#include "text/tokenizer/tokenizer.h"

namespace lockstep {

struct CallRule {
  Tool tool;
  bool strict = false;  // otherwise any arguments pass, and the tool's schema is never refused
};

struct GrammarSpec {
  enum class Answer { kFree, kJsonObject, kJsonSchema, kRegex, kGbnf, kChoices };

  Answer answer = Answer::kFree;
  std::string source;                // the schema; or a pattern or a grammar that the whole answer matches
  std::vector<std::string> choices;  // kChoices
  // With calls, a reply is the answer or else calls joined by newlines. A free answer is text in which each
  // <tool_call> opens a valid call.
  std::vector<CallRule> calls;
  CallForm call_form = CallForm::kXml;
  bool call_required = false;  // calls, and no answer
  bool single_call = false;
};

struct Grammar;

// Any thread may compile, but not the engine's: a new grammar takes milliseconds to seconds. Recent ones are kept.
class GrammarCompiler {
 public:
  // Masks cover `vocabulary` tokens. The tokenizer must outlive the compiler, which reads it when first used.
  GrammarCompiler(const Tokenizer& tokenizer, int vocabulary, std::vector<Token> end_tokens);
  GrammarCompiler(GrammarCompiler&&) noexcept;
  GrammarCompiler& operator=(GrammarCompiler&&) noexcept;
  ~GrammarCompiler();

  // Throws an Error, which is the request's fault, that names the keyword which cannot be enforced and where it is.
  // `checkpoint` is called about every millisecond, and may end the work with an exception.
  [[nodiscard]] std::shared_ptr<const Grammar> compile(const GrammarSpec& spec,
                                                       const std::function<void()>& checkpoint = {}) const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

// What is wrong with a finished reply, as its reader has taken it apart, or nothing if it fits its schemas.
std::optional<std::string> misfit(const Grammar& compiled, std::string_view answer, std::span<const ToolCall> calls);

// One reply's place in a grammar. End tokens are allowed exactly where the reply may end.
class GrammarMatcher {
 public:
  static constexpr size_t kMostRollback = 64;

  explicit GrammarMatcher(std::shared_ptr<const Grammar> compiled);
  GrammarMatcher(GrammarMatcher&&) noexcept;
  GrammarMatcher& operator=(GrammarMatcher&&) noexcept;
  ~GrammarMatcher();

  // False, with nothing changed, if the token may not come next. An end token is never taken.
  bool accept(Token token);
  // Takes back the last accepted tokens.
  void rollback(int tokens);
  [[nodiscard]] bool may_end();
  // Overwrites ceil(vocabulary / 32) words: bit t % 32 of word t / 32 allows token t.
  void fill_mask(std::span<uint32_t> mask);

  // True if the calls above will be quick at this place, as they are at the first. It is quick itself.
  bool prepare_quickly();
  // Makes them so, on a thread of its own. Every other call waits for that, and throws what it threw.
  void prepare_in_background();
  [[nodiscard]] bool is_preparing() const;

 private:
  class Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace lockstep
