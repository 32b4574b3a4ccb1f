// What OpenAI's dialects share.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "server/api/dialect.h"
#include "server/api/token_sorter.h"

namespace lockstep {

inline constexpr int kMaxChoices = 128;

// A token's name in log-probabilities: its text, or bytes:\xNN... if that is not UTF-8, or token_id:N if it has none
// or `by_id` says so.
std::string token_name(const Tokenizer& tokenizer, Token token, bool by_id = false);
const char* finish_reason(Ending ending);
Json usage_json(const Job& job, const std::vector<Choice>& choices);
// JSON has no infinity, and OpenAI writes -9999 for an impossible token.
Json logprob_json(float logprob);
// [{token, logprob, bytes, top_logprobs}]
Json logprob_entries(const Tokenizer& tokenizer, const Job& job, std::span<const ShownToken> tokens);

// Chat completions and completions: one envelope around a list of choices.
class ChoicesDialect : public Dialect {
 public:
  void close(const std::vector<Choice>& choices) override;
  void abort(const ApiError& error) override;

 protected:
  struct Names {
    std::string_view id_prefix;
    std::string_view whole;  // the `object` of a whole reply
    std::string_view chunk;
  };

  ChoicesDialect(const Call& call, Job job, const Names& names);

  // `entries` has one for each choice, from finished_entry.
  [[nodiscard]] Json whole_reply(const std::vector<Choice>& choices, const Json& entries) const;
  // Adds how the choice ended to its entry.
  [[nodiscard]] Json finished_entry(const Choice& choice, Json entry) const;
  void send_chunk(Json entry);
  void send_last_chunk(const Choice& choice, Json entry);
  // The first of the choice's tokens that no chunk has carried. They now count as sent.
  size_t take_unsent(const Choice& choice);
  [[nodiscard]] bool has_unsent(const Choice& choice) const { return sent_[choice.index] < choice.tokens.size(); }

 private:
  [[nodiscard]] Json chunk_head() const { return Json(chunk_head_).set("system_fingerprint", fingerprint()); }

  Json whole_head_;
  Json chunk_head_;
  bool include_usage_;
  std::vector<size_t> sent_;
};

// `n`, and `best_of`, which is served only where it changes nothing.
int read_choice_count(const Field& body);

}  // namespace lockstep
