#include "ops/sampler_rule.h"

#include <algorithm>

namespace lockstep {
namespace {

std::span<const Candidate> keep_top_k(std::span<const Candidate> ranked, const SamplingSettings& settings) {
  return settings.top_k > 0 ? ranked.first(std::min<size_t>(ranked.size(), settings.top_k)) : ranked;
}

}  // namespace

std::vector<Candidate> rank_logits(std::span<const float> logits, const Token* column_tokens) {
  std::vector<Candidate> ranked;
  for (size_t column = 0; column < logits.size(); ++column) {
    const Token token = column_tokens != nullptr ? column_tokens[column] : static_cast<Token>(column);
    if (token != kNone && logits[column] > -HUGE_VALF) ranked.push_back({logits[column], token});
  }
  std::stable_sort(ranked.begin(), ranked.end(), [](Candidate a, Candidate b) { return a.logit > b.logit; });
  return ranked;
}

std::vector<double> top_p_totals(std::span<const Candidate> ranked, const SamplingSettings& settings) {
  ranked = keep_top_k(ranked, settings);
  const double temperature = temperature_of(settings);
  std::vector<double> values(ranked.size());
  for (size_t rank = 0; rank < ranked.size(); ++rank) {
    const bool repeats = rank > 0 && ranked[rank].logit == ranked[rank - 1].logit;
    values[rank] =
        repeats ? values[rank - 1] : portable_exp(ranked[rank].logit / temperature - ranked[0].logit / temperature);
  }
  const double sum =
      pairwise_sum(static_cast<int>(values.size()), [&](int first, int) { return values.data() + first; });
  double total = 0;
  for (double& value : values) {
    total += value / sum;
    value = total;
  }
  return values;
}

Token draw_ranked(std::span<const Candidate> ranked, const SamplingSettings& settings, int32_t position) {
  if (ranked.empty()) return kNone;
  if (is_greedy(settings)) return ranked[0].token;
  ranked = keep_top_k(ranked, settings);
  if (cuts_by_top_p(settings)) {
    const std::vector<double> totals = top_p_totals(ranked, settings);
    const size_t below = std::lower_bound(totals.begin(), totals.end(), settings.top_p) - totals.begin();
    ranked = ranked.first(std::min(below + 1, ranked.size()));
  }
  const double temperature = temperature_of(settings);
  const double line = min_p_line(settings, ranked[0].logit / temperature);
  const uint64_t key = position_key(settings.seed, position);
  Token winner = ranked[0].token;
  double best = -HUGE_VAL;
  for (const Candidate& candidate : ranked) {
    const double x = candidate.logit / temperature;
    if (x < line) break;
    const double score = x + noise_of(token_key(key, candidate.token));
    if (score > best) {
      best = score;
      winner = candidate.token;
    }
  }
  return winner;
}

void adjust_logits(const Sampling& sampling, const Draw& draw, std::span<float> logits) {
  const LaneRule& rule = sampling.rules[draw.segment];
  if (sampling.adjustments != nullptr) {
    for (const Adjustment& adjustment : std::span(sampling.adjustments + rule.first_adjustment, rule.adjustments)) {
      if (static_cast<size_t>(adjustment.token) >= logits.size()) continue;
      float& logit = logits[adjustment.token];
      logit = adjusted_logit(logit, adjustment, rule.settings, draw, sampling.rows);
    }
  }
  if (sampling.masks == nullptr || draw.mask == kNone) return;
  const uint32_t* mask = sampling.masks + draw.mask * ceil_div<size_t>(logits.size(), 32);
  for (size_t column = 0; column < logits.size(); ++column) {
    if (((mask[column / 32] >> (column % 32)) & 1U) == 0) logits[column] = -HUGE_VALF;
  }
}

void sample_slowly(const Sampling& sampling, RowsView logits, int row) {
  const Draw& draw = sampling.draws[row];
  if (draw.segment == kNone) return;
  const Token* tokens = sampling.column_tokens;
  std::vector<float> values(logits.width);
  bool broken = false;
  for (int column = 0; column < logits.width; ++column) {
    values[column] = tokens != nullptr && tokens[column] == kNone ? -HUGE_VALF : to_float(logits.row(row)[column]);
    broken = broken || std::isnan(values[column]) || values[column] == HUGE_VALF;
  }
  const std::vector<Candidate> own = broken ? std::vector<Candidate>{} : rank_logits(values, tokens);
  double sum = 0;
  for (const Candidate& candidate : own) sum += std::exp(double{candidate.logit} - own[0].logit);
  const auto logprob = [&](double logit) { return static_cast<float>(logit - own[0].logit - std::log(sum)); };

  for (int rank = 0; sampling.top != nullptr && rank < std::min(draw.top_logprobs, kMaxTopLogprobs); ++rank) {
    sampling.top[row * kMaxTopLogprobs + rank] =
        rank < std::ssize(own) ? Drawn{own[rank].token, logprob(own[rank].logit)} : Drawn{kNone, -HUGE_VALF};
  }
  sampling.drawn[row] = {kNone, 0};
  if (own.empty()) return;
  Token token = draw.forced;
  if (token == kNone) {
    adjust_logits(sampling, draw, values);
    token = draw_ranked(rank_logits(values, tokens), sampling.rules[draw.segment].settings, draw.position);
  }
  if (token == kNone) return;
  const auto column = tokens != nullptr ? std::find(tokens, tokens + logits.width, token) - tokens : token;
  if (column >= 0 && column < logits.width) sampling.drawn[row] = {token, logprob(to_float(logits.row(row)[column]))};
}

}  // namespace lockstep
