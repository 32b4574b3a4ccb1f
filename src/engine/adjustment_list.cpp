#include "engine/adjustment_list.h"

#include <algorithm>
#include <cmath>

namespace lockstep {

AdjustmentList::AdjustmentList(const Request& request)
    : penalized_(request.sampling.repetition_penalty != 1 || request.sampling.frequency_penalty != 0 ||
                 request.sampling.presence_penalty != 0) {
  std::vector<Adjustment> parts;
  parts.reserve(request.logit_bias.size());
  for (const auto& [token, bias] : request.logit_bias) parts.push_back({.token = token, .bias = bias});
  if (request.sampling.repetition_penalty != 1) {
    for (const Token token : request.prompt) parts.push_back({.token = token, .in_prompt = 1});
  }
  std::ranges::stable_sort(parts, {}, &Adjustment::token);
  for (const Adjustment& part : parts) {
    if (entries_.empty() || entries_.back().token != part.token) entries_.push_back({.token = part.token});
    entries_.back().bias += part.bias;
    entries_.back().in_prompt |= part.in_prompt;
  }
}

void AdjustmentList::expect(std::span<const Token> drafts) {
  if (!penalized_) return;
  for (const Token token : drafts) entry_of(token);
}

void AdjustmentList::count(Token reply_token) {
  if (penalized_) ++entry_of(reply_token).reply_count;
}

void AdjustmentList::ban(std::span<const Token> tokens) {
  for (const Token token : tokens) before_ban_.push_back(entry_of(token));
  for (const Token token : tokens) entry_of(token).bias = -HUGE_VALF;
}

void AdjustmentList::lift_ban() {
  for (const Adjustment& before : before_ban_) entry_of(before.token).bias = before.bias;
  before_ban_.clear();
}

Adjustment& AdjustmentList::entry_of(Token token) {
  const auto place = std::ranges::lower_bound(entries_, token, {}, &Adjustment::token);
  return place != entries_.end() && place->token == token ? *place : *entries_.insert(place, {.token = token});
}

}  // namespace lockstep
