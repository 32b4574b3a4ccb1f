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
      end_tokens_(service.end_tokens),
      latencies_(service.latencies),
      choice_(choice),
      stream_(job.stream),
      has_grammar_(job.grammar != nullptr),
      keeps_stop_(job.keeps_stop),
      calls_left_(job.max_calls.value_or(std::numeric_limits<int>::max())),
      stop_tokens_(job.settings.stop_tokens),
      mailbox_(std::move(mailbox)),
      parser_(service.tokenizer, job.reply),
      last_token_at_(arrival) {
  const bool may_reason = job.reply.in_reasoning || job.reply.may_open_reasoning;
  has_budget_ = job.thinking_budget && may_reason;
  if (!job.grammar && !may_reason) return;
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

bool ReplyWatcher::overrules(Token stop_token) {
  if (!guide_ || !guide_->is_owed_answer()) return false;
  // A stop token that the request added ends the reply wherever it comes, and calls are an answer. Neither would fit a
  // grammar.
  const bool is_models_own = std::ranges::find(end_tokens_, stop_token) != end_tokens_.end();
  if (!has_grammar_ && (!is_models_own || parser_.reasoning_ends_with_calls())) return false;
  guide_->insist_on_answer();
  return true;
}

bool ReplyWatcher::on_token(const ScoredToken& token) {
  if (!std::exchange(round_has_tokens_, true)) time_round();
  update_.tokens.push_back(kept(token));
  const bool stops = std::ranges::find(stop_tokens_, token.token) != stop_tokens_.end();
  if (stops && !keeps_stop_) return true;
  if (!stops && guide_ && !guide_->advance(token.token))
    fail("token {} was drawn, which the grammar forbids", token.token);
  const bool was_reasoning = parser_.in_reasoning();
  const bool goes_on = parser_.push(token.token);
  ++parsed_;
  collect_events();
  // The tag that closes the reasoning, and the blank line after it, belong to no part.
  const bool only_breaks_lines = tokenizer_.bytes(token.token).find_first_not_of('\n') == std::string_view::npos;
  after_reasoning_ = was_reasoning ? !parser_.in_reasoning() : after_reasoning_ && only_breaks_lines;
  if (after_reasoning_) held_from_ = parsed_;
  update_.tokens.back().in_reasoning = after_reasoning_ || parser_.in_reasoning();
  return goes_on && calls_left_ > 0;
}

void ReplyWatcher::on_round() {
  if (std::exchange(round_has_tokens_, false) && stream_) post();
  if (guide_) guide_->prepare_mask();
}

void ReplyWatcher::on_finish(const Outcome& outcome) {
  parser_.finish(outcome.finish != Finish::kEndToken && outcome.finish != Finish::kWatcher);
  collect_events();
  update_.outcome = outcome;
  update_.stop_string = parser_.reply().stop;
  if (keeps_stop_ && update_.stop_string) {
    update_.events.push_back({{ReplyEvent::Kind::kContent, *update_.stop_string}, held_from_, parsed_});
  }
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
  for (ReplyEvent& event : events) {
    if (calls_left_ == 0) break;
    if (event.kind == ReplyEvent::Kind::kCallEnd) --calls_left_;
    update_.events.push_back({std::move(event), held_from_, parsed_});
  }
  if (!events.empty()) held_from_ = parsed_;
}

void ReplyWatcher::post() {
  update_.choice = choice_;
  mailbox_->post(std::exchange(update_, {}));
}

}  // namespace lockstep
