// The one request that every dialect translates to, and the one account of a reply that it translates from.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/request.h"
#include "server/api/api_error.h"
#include "text/chat/chat_format.h"
#include "text/grammar/grammar.h"
#include "text/reply/reply_parser.h"

namespace lockstep {

struct Job {
  std::vector<ChatPrompt> prompts;
  std::string prompt_field;  // where they came from, for errors
  int choices = 1;           // for each prompt
  Request settings;          // all but the prompt, the watcher and the flag that cancels
  ReplyOptions reply;
  std::shared_ptr<const Grammar> grammar;  // of what follows the reasoning
  std::optional<int> thinking_budget;
  std::optional<int> max_calls;  // the reply ends with that many
  std::string unserved_cut;      // a field that asks for a prompt to be cut, which matters only if it is too long
  bool ignore_eos = false;
  bool keeps_stop = false;  // the stop string or token is part of the text
  bool hides_reasoning = false;
  bool stream = false;
  bool logprobs = false;
  bool names_tokens_by_id = false;  // in log-probabilities
  bool return_token_ids = false;
  bool mark_drafts = false;
  WeightsVersionPtr weights;        // when it was read
  std::string cache_epoch;          // Edition::cache_salt
  std::string model;                // the name to answer under
  std::optional<ApiError> refusal;  // in place of prompts: a dialect may tell it in a stream
};

struct Scored {
  Token token = 0;
  float logprob = 0;
  std::vector<Drawn> top;
  bool from_draft = false;
  bool in_reasoning = false;  // its tags and the blank line after it included
};

// A stretch of a reply. One part is open at a time.
struct Part {
  enum class Kind { kReasoning, kContent, kCall };
  Kind kind = Kind::kContent;
  std::string text;        // of a call, its JSON arguments
  bool cut = false;        // a limit ended it; a call's JSON is then left open
  size_t first_token = 0;  // of those that gave its text
  size_t end_token = 0;
  bool from_draft = false;  // with Job::mark_drafts, of the text added last
  std::string name;         // the rest are a call's
  std::string id;           // without a dialect's prefix
  int call = 0;             // counts the reply's calls from 0
};

enum class Ending { kEndToken, kStopString, kToolCalls, kLength, kAborted };
inline bool is_cut(Ending ending) { return ending == Ending::kLength || ending == Ending::kAborted; }

// One reply, as far as it has come.
struct Choice {
  size_t index = 0;
  size_t prompt = 0;  // in Job::prompts
  uint64_t seed = 0;
  int cached_tokens = 0;
  std::vector<Scored> prompt_scores;  // with Request::score_prompt, from the second token on
  std::vector<Scored> tokens;         // the end token included
  std::vector<Part> parts;

  // Set when it is finished.
  Ending ending = Ending::kLength;
  std::string stop_string;
  int reasoning_tokens = 0;
  double first_token_seconds = 0;  // from the request's arrival
  Outcome outcome;

  [[nodiscard]] std::vector<Token> token_ids(size_t first = 0) const;
  [[nodiscard]] std::string text_of(Part::Kind kind) const;  // of all such parts
};

// A prompt counts once, however many choices it has.
struct Usage {
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t reply_tokens = 0;
  int64_t reasoning_tokens = 0;
};

Usage usage_of(const Job& job, const std::vector<Choice>& choices);

}  // namespace lockstep
