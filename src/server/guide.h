#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/numbers.h"
#include "text/grammar/grammar.h"
#include "text/tokenizer/tokenizer.h"

namespace lockstep {

struct GuideRules {
  std::shared_ptr<const Grammar> grammar;  // of the answer; may be null
  std::optional<int> thinking_budget;
  bool in_reasoning = false;
  bool may_open_reasoning = false;
  std::vector<Token> stop_tokens;
  int min_tokens = 0;  // under it, a grammar's answer ends only if nothing can be added
};

// Says which tokens may come next in a reply with reasoning or a grammar. The answer depends only on the tokens drawn
// before, drafts or not, which is why a guided reply is the same with drafts and without.
class Guide {
 public:
  // The tokenizer must outlive the guide.
  Guide(const Tokenizer& tokenizer, GuideRules rules);

  // Takes each token of the reply but a stop token. False if it was not allowed.
  bool advance(Token token);
  // Whether a stop token now would leave the reply without an answer, because it cuts the reasoning short or follows
  // reasoning that was.
  [[nodiscard]] bool is_owed_answer() const;
  // In place of such a token: closes the reasoning as a budget does, and bars stop tokens until an answer has begun.
  void insist_on_answer();
  // As Watcher's functions of the same names.
  size_t allowed_drafts(std::span<const Token> drafts);
  void fill_masks(std::span<const Token> drafts, std::span<uint32_t> masks);
  // After a round's tokens. A slow mask is begun on another thread, and the reply should sit rounds out meanwhile.
  void prepare_mask();
  [[nodiscard]] bool is_preparing() const { return matcher_ && matcher_->is_preparing(); }

 private:
  enum class Phase {
    kUndecided,  // the first token may open the reasoning
    kReasoning,
    kClosing,  // the rest of `closing_` is forced
    kAnswer,
  };
  struct State {
    Phase phase = Phase::kAnswer;
    int tokens = 0;
    int reasoning_tokens = 0;
    bool at_line_start = false;  // of the reasoning
    size_t closing_at = 0;
    bool cut_short = false;  // the reasoning was closed for the model, and no answer has begun
    int matched = 0;         // tokens that the matcher has taken
  };

  bool step(State& state, Token token);
  bool step_reasoning(State& state, Token token) const;
  void reason_on(State& state, bool at_line_start) const;
  void cut_reasoning(State& state) const;
  void force_from(State& state, size_t closing_at) const;
  void fill_mask(const State& state, std::span<uint32_t> mask);
  void fill_answer_mask(const State& state, std::span<uint32_t> mask);
  void take_back(const State& ahead);

  const Tokenizer& tokenizer_;
  GuideRules rules_;
  std::optional<GrammarMatcher> matcher_;
  std::optional<Token> open_tag_;
  std::optional<Token> close_tag_;
  std::optional<Token> call_tag_;
  std::vector<Token> closing_;  // what templates put between reasoning and answer
  size_t close_tag_at_ = 0;     // in `closing_`
  State state_;
  bool insists_ = false;
};

}  // namespace lockstep
