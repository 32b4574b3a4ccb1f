#include "server/guide.h"

#include <algorithm>

#include "text/tags.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

void set_allowed(std::span<uint32_t> mask, Token token, bool allowed) {
  const auto word = static_cast<size_t>(token) / 32;
  const uint32_t bit = 1U << (static_cast<uint32_t>(token) % 32);
  if (word < mask.size()) mask[word] = allowed ? mask[word] | bit : mask[word] & ~bit;
}

}  // namespace

Guide::Guide(const Tokenizer& tokenizer, GuideRules rules)
    : tokenizer_(tokenizer),
      rules_(std::move(rules)),
      open_tag_(tokenizer.find(kThinkOpen)),
      close_tag_(tokenizer.find(kThinkClose)),
      call_tag_(tokenizer.find(kToolCallOpen)) {
  if (rules_.grammar) matcher_.emplace(rules_.grammar);
  if (!close_tag_) return;
  closing_ = tokenizer.encode("\n</think>\n\n");
  close_tag_at_ = static_cast<size_t>(std::ranges::find(closing_, *close_tag_) - closing_.begin());
  if (rules_.in_reasoning) {
    reason_on(state_, true);
  } else if (rules_.may_open_reasoning && open_tag_) {
    state_.phase = Phase::kUndecided;
  }
}

bool Guide::advance(Token token) { return step(state_, token); }

bool Guide::is_owed_answer() const {
  return state_.phase == Phase::kReasoning || (state_.phase == Phase::kAnswer && state_.cut_short && !insists_);
}

void Guide::insist_on_answer() {
  if (state_.phase == Phase::kReasoning) cut_reasoning(state_);
  insists_ = true;
}

size_t Guide::allowed_drafts(std::span<const Token> drafts) {
  State ahead = state_;
  size_t allowed = 0;
  // A draft whose mask is slow is left out, which changes no reply.
  while (allowed < drafts.size() && step(ahead, drafts[allowed]) && (!matcher_ || matcher_->prepare_quickly())) {
    ++allowed;
  }
  take_back(ahead);
  return allowed;
}

void Guide::fill_masks(std::span<const Token> drafts, std::span<uint32_t> masks) {
  const size_t words = masks.size() / (drafts.size() + 1);
  State ahead = state_;
  for (size_t row = 0;; ++row) {
    fill_mask(ahead, masks.subspan(row * words, words));
    if (row == drafts.size() || !step(ahead, drafts[row])) break;
  }
  take_back(ahead);
}

void Guide::prepare_mask() {
  if (matcher_ && !matcher_->prepare_quickly()) matcher_->prepare_in_background();
}

void Guide::take_back(const State& ahead) {
  if (matcher_ && ahead.matched > state_.matched) matcher_->rollback(ahead.matched - state_.matched);
}

bool Guide::step(State& state, Token token) {
  // Nothing follows a stop token, and the row before it draws it whether it is drafted or not.
  if (std::ranges::find(rules_.stop_tokens, token) != rules_.stop_tokens.end()) return false;
  ++state.tokens;
  if (state.phase == Phase::kReasoning) return step_reasoning(state, token);
  if (state.phase == Phase::kClosing) {
    if (token != closing_[state.closing_at]) return false;
    force_from(state, state.closing_at + 1);
    return true;
  }
  if (state.phase == Phase::kUndecided && token == open_tag_) {
    reason_on(state, false);
    return true;
  }
  state.phase = Phase::kAnswer;
  const bool shows = token == call_tag_ || (!tokenizer_.is_special(token) && !trim(tokenizer_.bytes(token)).empty());
  if (shows) state.cut_short = false;
  if (!matcher_) return true;
  if (!matcher_->accept(token)) return false;
  ++state.matched;
  return true;
}

bool Guide::step_reasoning(State& state, Token token) const {
  if (token == close_tag_) {
    // A grammar starts where the answer does, so the blank line before it is not left to the model.
    force_from(state, matcher_ ? close_tag_at_ + 1 : closing_.size());
    return true;
  }
  ++state.reasoning_tokens;
  reason_on(state, tokenizer_.bytes(token).ends_with('\n'));
  return !matcher_ || token != call_tag_;
}

void Guide::reason_on(State& state, bool at_line_start) const {
  state.phase = Phase::kReasoning;
  state.at_line_start = at_line_start;
  if (rules_.thinking_budget && state.reasoning_tokens >= *rules_.thinking_budget) cut_reasoning(state);
}

void Guide::cut_reasoning(State& state) const {
  state.cut_short = true;
  force_from(state, state.at_line_start ? close_tag_at_ : 0);
}

void Guide::force_from(State& state, size_t closing_at) const {
  state.closing_at = closing_at;
  state.phase = closing_at < closing_.size() ? Phase::kClosing : Phase::kAnswer;
}

void Guide::fill_mask(const State& state, std::span<uint32_t> mask) {
  if (state.phase == Phase::kClosing) {
    std::ranges::fill(mask, 0);
    set_allowed(mask, closing_[state.closing_at], true);
  } else if (state.phase != Phase::kReasoning) {
    fill_answer_mask(state, mask);
    if (state.phase == Phase::kUndecided && open_tag_) set_allowed(mask, *open_tag_, true);
  } else if (matcher_) {
    for (const Token stop : rules_.stop_tokens) set_allowed(mask, stop, state.tokens >= rules_.min_tokens);
    // A call made here would escape the grammar.
    if (call_tag_) set_allowed(mask, *call_tag_, false);
  }
}

void Guide::fill_answer_mask(const State& state, std::span<uint32_t> mask) {
  if (matcher_) matcher_->fill_mask(mask);
  // A request's own stop tokens may be text that the grammar allows, and must not cut its value short.
  const bool unfinished = matcher_ && (state.tokens < rules_.min_tokens || !matcher_->may_end());
  if (!unfinished && !(insists_ && state.cut_short)) return;
  for (const Token stop : rules_.stop_tokens) set_allowed(mask, stop, false);
  if (matcher_ && std::ranges::all_of(mask, [](uint32_t word) { return word == 0; })) matcher_->fill_mask(mask);
}

}  // namespace lockstep
