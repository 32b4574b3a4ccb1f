#include "server/limits/admission.h"

#include <algorithm>

#include "server/limits/prompt_limits.h"

namespace lockstep {
namespace {

constexpr int64_t kMaxTokensInRequest = 1 << 26;
constexpr size_t kWindowBytes = 128 << 20;

// The usual sizes of the parts of an answer. Its text is held twice over while it is written.
constexpr size_t kAnswerCopies = 2;
constexpr size_t kTokenTextBytes = 8;
constexpr size_t kTokenIdBytes = 7;
constexpr size_t kEchoedScoreBytes = 36;
constexpr size_t kReplyScoreBytes = 72;

// What the engine and the reply's parser hold for each reply that they have.
size_t engine_bytes(const Job& job, const ChatPrompt& prompt) {
  constexpr size_t kParsedSchemaCopies = 8;
  size_t bytes = 2 * sizeof(Token) * prompt.tokens.size();
  bytes += job.settings.logit_bias.size() * (sizeof(job.settings.logit_bias.front()) + sizeof(Adjustment));
  for (const Tool& tool : job.reply.tools) bytes += kParsedSchemaCopies * tool.parameters.size();
  return bytes;
}

}  // namespace

Admission::Admission(const Call& call, const Job& job)
    : service_(call.service),
      job_(job),
      replies_(job.prompts.size() * static_cast<size_t>(job.choices)),
      memory_(call.service.held_memory) {
  if (job.refusal) throw ApiError(*job.refusal);
  const std::string uncut =
      job.unserved_cut.empty() ? "" : " A prompt is never cut, even with " + job.unserved_cut + ".";
  for (const ChatPrompt& prompt : job.prompts) check_prompt(service_, prompt.tokens, job.prompt_field, uncut);
  if (usage_of(job, {}).prompt_tokens * job.choices > kMaxTokensInRequest) {
    throw ApiError(400, fmt::format("n copies of {} hold more than {} tokens", job.prompt_field, kMaxTokensInRequest),
                   "n");
  }

  size_t reply_bytes = 1;
  size_t picture_bytes = 0;
  for (const ChatPrompt& prompt : job.prompts) {
    const size_t echo = echo_bytes(call, prompt);
    reply_bytes = std::max(reply_bytes, engine_bytes(job, prompt) + (job.stream ? echo : 0));
    held_bytes_ += sizeof(Token) * prompt.tokens.size() + (job.stream ? 0 : echo * static_cast<size_t>(job.choices));
    for (const PlacedPicture& placed : prompt.pictures) picture_bytes += placed.picture->size_bytes();
  }
  // A history that fits the context is never refused for its pictures alone.
  held_bytes_ += std::min(picture_bytes, service_.held_memory.largest_share() / 2);
  // Twice the lanes, so that the next reply is already queued when one frees.
  const size_t wanted = std::min(replies_, 2 * static_cast<size_t>(service_.engine.stats().lanes));
  window_ = std::clamp<size_t>(kWindowBytes / reply_bytes, 1, wanted);
  held_bytes_ += window_ * reply_bytes;
  check_size();
  if (!memory_.try_resize(held_bytes_)) throw ApiError(429, kMemoryIsFull, "", kRateLimitExceeded);
  join_queue();
}

Admission::~Admission() {
  service_.open_replies -= static_cast<int>(replies_ - finished_);
  service_.held_back_replies -= static_cast<int>(replies_ - released_);
}

void Admission::join_queue() {
  const auto replies = static_cast<int>(replies_);
  const std::optional<int> max_queue = service_.options.max_queue;
  const int lanes = service_.engine.stats().lanes;
  if (max_queue && replies - lanes > *max_queue) {
    throw ApiError(400, fmt::format("the request asks for {} replies, but the queue holds {}", replies, *max_queue),
                   "n");
  }
  int open = service_.open_replies;
  do {
    if (max_queue && open + replies - lanes > *max_queue) {
      throw ApiError(429, fmt::format("the queue is full, at {}: try again shortly", *max_queue), "",
                     kRateLimitExceeded);
    }
  } while (!service_.open_replies.compare_exchange_weak(open, open + replies));
  service_.held_back_replies += replies;
}

size_t Admission::release_replies() {
  const size_t count = std::min(replies_, finished_ + window_) - released_;
  released_ += count;
  service_.held_back_replies -= static_cast<int>(count);
  return count;
}

// Of a token's experts in base64, at four bytes each.
size_t Admission::route_bytes() const {
  return job_.settings.notes_routes ? size_t{6} * service_.routes.layers * service_.routes.chosen : 0;
}

size_t Admission::score_bytes() const { return sizeof(Drawn) * static_cast<size_t>(job_.settings.top_logprobs); }

// What one choice repeats of its prompt.
size_t Admission::echo_bytes(const Call& call, const ChatPrompt& prompt) const {
  const size_t tokens = prompt.tokens.size();
  size_t text = job_.return_token_ids && !job_.stream ? kTokenIdBytes * tokens : 0;
  if (const Field echo = call.body["echo"]; echo.is_boolean() && echo.boolean()) {
    for (const Token token : prompt.tokens) text += service_.tokenizer.bytes(token).size();
  }
  text += tokens * route_bytes();
  if (!job_.settings.score_prompt) return kAnswerCopies * text;
  text += tokens * kEchoedScoreBytes * (1 + static_cast<size_t>(job_.settings.top_logprobs));
  return kAnswerCopies * text + tokens * (sizeof(Scored) + score_bytes());
}

void Admission::count_tokens(size_t tokens) {
  size_t written = kTokenTextBytes + (job_.return_token_ids ? kTokenIdBytes : 0);
  written += route_bytes();
  if (job_.logprobs) written += kReplyScoreBytes * (1 + static_cast<size_t>(job_.settings.top_logprobs));
  held_bytes_ += tokens * (sizeof(Scored) + score_bytes() + (job_.stream ? kTokenTextBytes : kAnswerCopies * written));
  check_size();
  if (!memory_.try_overdraw(held_bytes_)) throw ApiError(429, kMemoryIsFull, "", kRateLimitExceeded);
}

void Admission::finish(Choice& choice) {
  ++finished_;
  --service_.open_replies;
  if (!job_.stream || replies_ == 1) return;
  choice.prompt_scores = std::vector<Scored>();
  for (Scored& token : choice.tokens) token.top = std::vector<Drawn>();
  held_bytes_ -= choice.tokens.size() * score_bytes();
}

void Admission::check_size() const {
  const size_t most = service_.held_memory.largest_share();
  if (held_bytes_ <= most) return;
  throw ApiError(400, fmt::format("the answer needs more than the {} MiB that one request may hold: {}ask for fewer "
                                  "replies, tokens or log-probabilities",
                                  most >> 20, job_.stream ? "" : "stream it, or "));
}

}  // namespace lockstep
