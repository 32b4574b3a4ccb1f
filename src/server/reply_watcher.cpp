#include "server/reply_watcher.h"

#include <algorithm>
#include <limits>

#include "base/error.h"

namespace lockstep {
namespace {

// A stream with this many tokens waiting behind a full socket sits rounds out until its reader is back.
constexpr size_t kMaxUnreadTokens = 1024;

Scored kept(const ScoredToken& token) {
  return {token.token, token.logprob, {token.top.begin(), token.top.end()}, token.from_draft};
}

}  // namespace

void Mailbox::post(Update update) {
  {
    const std::lock_guard lock(mutex_);
    unread_tokens_ += update.tokens.size();
    updates_.push_back(std::move(update));
    if (updates_.size() > 1) return;
  }
  ringer_.ring(bell_);
}

std::vector<Update> Mailbox::take() {
  bell_->silence();
  const std::lock_guard lock(mutex_);
  unread_tokens_ = 0;
  return std::exchange(updates_, {});
}

bool Mailbox::full() const { return unread_tokens_ >= kMaxUnreadTokens; }

ReplyWatcher::ReplyWatcher(Service& service, const Job& job, size_t choice, Instant arrival,
                           std::shared_ptr<Mailbox> mailbox)
    : tokenizer_(service.tokenizer),
      latencies_(service.latencies),
      choice_(choice),
      stream_(job.stream),
      stop_tokens_(job.settings.stop_tokens),
      mailbox_(std::move(mailbox)),
      parser_(service.tokenizer, job.reply),
      last_token_at_(arrival) {
  const bool may_reason = job.reply.in_reasoning || job.reply.may_open_reasoning;
  if (!job.grammar && !(job.thinking_budget && may_reason)) return;
  guide_.emplace(service.tokenizer,
                 GuideRules{.grammar = job.grammar,
                            .thinking_budget = job.thinking_budget,
                            .in_reasoning = job.reply.in_reasoning,
                            .may_open_reasoning = job.reply.may_open_reasoning,
                            .stop_tokens = stop_tokens_,
                            .min_tokens = job.ignore_eos ? std::numeric_limits<int>::max() : job.settings.min_tokens});
}

void ReplyWatcher::on_start(int cached_tokens) {
  update_.cached_tokens = cached_tokens;
  if (stream_) post();
}

void ReplyWatcher::on_prompt_token(const ScoredToken& token) { update_.prompt_scores.push_back(kept(token)); }

bool ReplyWatcher::on_token(const ScoredToken& token) {
  if (!std::exchange(round_has_tokens_, true)) time_round();
  update_.tokens.push_back(kept(token));
  if (std::ranges::find(stop_tokens_, token.token) != stop_tokens_.end()) return true;
  if (guide_ && !guide_->advance(token.token)) fail("token {} was drawn, which the grammar forbids", token.token);
  const bool was_reasoning = parser_.in_reasoning();
  const bool goes_on = parser_.push(token.token);
  ++parsed_;
  collect_events();
  // The tag that closes the reasoning, and the blank line after it, belong to no part.
  after_reasoning_ =
      was_reasoning ? !parser_.in_reasoning() : after_reasoning_ && trim(tokenizer_.bytes(token.token)).empty();
  if (after_reasoning_) held_from_ = parsed_;
  return goes_on;
}

void ReplyWatcher::on_round() {
  if (std::exchange(round_has_tokens_, false) && stream_) post();
}

void ReplyWatcher::on_finish(const Outcome& outcome) {
  parser_.finish(outcome.finish != Finish::kEndToken && outcome.finish != Finish::kWatcher);
  collect_events();
  update_.outcome = outcome;
  update_.stop_string = parser_.reply().stop;
  update_.reasoning_tokens = parser_.reply().reasoning_tokens;
  update_.first_token_seconds = first_token_seconds_.value_or(0);
  post();
}

size_t ReplyWatcher::allowed_drafts(std::span<const Token> drafts) {
  return guide_ ? guide_->allowed_drafts(drafts) : drafts.size();
}

void ReplyWatcher::fill_masks(std::span<const Token> drafts, std::span<uint32_t> masks) {
  if (guide_) guide_->fill_masks(drafts, masks);
}

void ReplyWatcher::time_round() {
  const Instant now = std::chrono::steady_clock::now();
  const double seconds = std::chrono::duration<double>(now - std::exchange(last_token_at_, now)).count();
  (first_token_seconds_ ? latencies_.token_gap : latencies_.first_token).observe(seconds);
  if (!first_token_seconds_) first_token_seconds_ = seconds;
}

// Token by token, so that a part's tokens do not depend on how rounds grouped them.
void ReplyWatcher::collect_events() {
  std::vector<ReplyEvent> events = parser_.take_events();
  for (ReplyEvent& event : events) update_.events.push_back({std::move(event), held_from_, parsed_});
  if (!events.empty()) held_from_ = parsed_;
}

void ReplyWatcher::post() {
  update_.choice = choice_;
  mailbox_->post(std::exchange(update_, {}));
}

}  // namespace lockstep
