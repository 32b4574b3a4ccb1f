#include "engine/sequence.h"

#include <fmt/core.h>

#include <algorithm>

namespace lockstep {
namespace {

// Empty if there is none.
std::string request_fault(const Request& request, const ModelInfo& model, int context) {
  const int vocabulary = model.vocabulary;
  if (request.prompt.empty()) return "the prompt is empty";
  if (std::ssize(request.prompt) > context) {
    return fmt::format("the prompt has {} tokens, but the context holds {}", request.prompt.size(), context);
  }
  for (int end = 0; const PlacedPicture& placed : request.pictures) {
    if (placed.picture->rows() > model.picture_rows || placed.picture->frames.empty())
      return fmt::format("the model takes pictures of up to {} rows", model.picture_rows);
    if (placed.first < std::exchange(end, placed.end()) || end > std::ssize(request.prompt))
      return "the pictures overlap, or lie outside the prompt";
  }
  std::string fault;
  const auto check = [&](const char* field, Token token) {
    if (token >= 0 && token < vocabulary) return;
    fault = fmt::format("{}: expected token ids from 0 to {}, found {}", field, vocabulary - 1, token);
  };
  for (const Token token : request.prompt) check("prompt", token);
  for (const auto& bias : request.logit_bias) check("logit_bias", bias.first);
  return fault;
}

}  // namespace

Sequence::Sequence(Request given, const ModelInfo& model, int context)
    : request(std::move(given)), adjustments(request) {
  if (std::string fault = request_fault(request, model, context); !fault.empty()) {
    end(Finish::kError, std::move(fault));
    return;
  }
  std::erase_if(request.stop_tokens, [&](Token token) { return token < 0 || token >= model.vocabulary; });
  request.top_logprobs = std::clamp(request.top_logprobs, 0, kMaxTopLogprobs);
  tokens = std::move(request.prompt);
  // Only pages that were written for such requests hold their routes.
  if (request.adapter || request.notes_routes)
    request.cache_salt += fmt::format("\n{} {}", request.adapter ? request.adapter->digest : "", request.notes_routes);
  if (request.cache) renew_key();
  if (request.is_aborted) end(Finish::kAborted);
  prompt_size = size();
  final_size = prompt_size + std::clamp(request.max_tokens, 0, context - prompt_size);
  // A constrained sequence's masks do this instead, since its grammar may allow nothing else.
  if (request.min_tokens > 0 && !request.constrained) adjustments.ban(request.stop_tokens);
}

void Sequence::end(Finish finish, std::string error) {
  if (ended) return;
  ended = true;
  outcome.finish = finish;
  outcome.error = std::move(error);
  const Instant instant = now();
  outcome.queue_seconds = seconds_between(arrival, started ? start : instant);
  if (started) outcome.prefill_seconds = seconds_between(start, first_token.value_or(instant));
  if (first_token) outcome.decode_seconds = seconds_between(*first_token, instant);
}

void Sequence::fail_with(std::string error) {
  if (failed()) return;
  ended = false;
  end(Finish::kError, std::move(error));
}

void Sequence::poll(Instant instant) {
  if (request.cancelled && request.cancelled->load(std::memory_order_relaxed)) end(Finish::kCancelled);
  bool paused = false;
  if (started && !ended) tell([&](const Watcher& watcher) { paused = watcher.paused(); });
  paused_since = paused ? std::optional(paused_since.value_or(instant)) : std::nullopt;
}

bool Sequence::overrules(Token token) {
  if (std::ranges::find(request.stop_tokens, token) == request.stop_tokens.end()) return false;
  bool overruled = false;
  tell([&](Watcher& watcher) { overruled = watcher.overrules(token); });
  request.constrained = request.constrained || overruled;
  return overruled;
}

void Sequence::append(const ScoredToken& token) {
  if (!first_token) first_token = now();
  tokens.push_back(token.token);
  adjustments.count(token.token);
  if (reply_size() == request.min_tokens) adjustments.lift_ban();
  bool goes_on = true;
  tell([&](Watcher& watcher) { goes_on = watcher.on_token(token); });
  if (std::ranges::find(request.stop_tokens, token.token) != request.stop_tokens.end()) end(Finish::kEndToken);
  if (!goes_on) end(Finish::kWatcher);
  if (size() == final_size) end(Finish::kLength);
}

}  // namespace lockstep
