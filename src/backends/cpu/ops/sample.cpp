// One thread draws one row, in a few passes over an fp32 copy. A narrow draw selects its ranks and follows the rule.
// A wide one ranks nothing: it races the whole row, then asks only whether top_p keeps the winner.
//
// Weights are added four at a time in column order, with 128-bit vectors that every processor has, so the bits do not
// depend on the instruction set. Rows are padded to whole blocks with -infinity.
#include "backends/cpu/ops/sample.h"

#include <algorithm>
#include <functional>
#include <span>
#include <vector>

#include "backends/cpu/ops/ops.h"
#include "backends/cpu/simd/simd.h"
#include "ops/sampler_rule.h"

namespace lockstep {
namespace {

using FourFloats = float __attribute__((vector_size(16)));

constexpr int kMostSortedRanks = 1024;

FourFloats load_four(const float* values) {
  FourFloats four;
  memcpy(&four, values, sizeof four);
  return four;
}

// The largest of a block, a lane at a time.
FourFloats largest_fours(const float* block) {
  const auto larger = [](FourFloats a, FourFloats b) { return a > b ? a : b; };
  FourFloats parts[4];
  for (int at = 0; at < kSampleBlock / 4; ++at) {
    parts[at % 4] = at < 4 ? load_four(block + 4 * at) : larger(load_four(block + 4 * at), parts[at % 4]);
  }
  return larger(larger(parts[0], parts[1]), larger(parts[2], parts[3]));
}

float largest_logit(std::span<const float> logits) {
  FourFloats largest = FourFloats{} - HUGE_VALF;
  for (size_t block = 0; block < logits.size(); block += kSampleBlock) {
    const FourFloats own = largest_fours(&logits[block]);
    largest = own > largest ? own : largest;
  }
  return std::max({largest[0], largest[1], largest[2], largest[3]});
}

// The sum of 2^((logit - lead) * scale) over the logits that are at least `least`, or NaN.
double weight_sum(std::span<const float> logits, float lead, float scale, float least = -HUGE_VALF) {
  const auto weigh = simd().weigh_logits;
  double total = 0;
  for (size_t block = 0; block < logits.size(); block += kSampleBlock) {
    float weights[kSampleBlock];
    weigh(&logits[block], {.lead = lead, .scale = scale, .least = least}, weights);
    FourFloats sums{};
    for (int at = 0; at < kSampleBlock; at += 4) sums += load_four(weights + at);
    total += (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
  return total;
}

// The best `count` keys, or all that there are, with the worst of them last if there are that many.
std::vector<RankKey> best_keys(std::span<const float> logits, size_t count) {
  std::vector<RankKey> keys;
  float bar = -HUGE_VALF;
  const auto trim = [&] {
    std::nth_element(keys.begin(), keys.begin() + static_cast<ptrdiff_t>(count) - 1, keys.end(), std::greater());
    keys.resize(count);
    bar = logit_of(keys.back());
  };
  for (size_t block = 0; block < logits.size(); block += kSampleBlock) {
    if (largest_logit(logits.subspan(block, kSampleBlock)) <= bar) continue;
    for (size_t column = block; column < block + kSampleBlock; ++column) {
      if (logits[column] <= bar) continue;  // an equal logit in a later column ranks lower
      keys.push_back(rank_key(logits[column], static_cast<int>(column)));
      if (keys.size() == 2 * count) trim();
    }
  }
  if (keys.size() >= count) trim();
  return keys;
}

// The best `count` columns, best first.
std::vector<Candidate> best_ranks(std::span<const float> logits, int count, const Token* column_tokens) {
  std::vector<RankKey> keys = best_keys(logits, count);
  std::sort(keys.begin(), keys.end(), std::greater());
  std::vector<Candidate> ranked;
  ranked.reserve(keys.size());
  for (const RankKey key : keys) {
    ranked.push_back({logit_of(key), column_tokens != nullptr ? column_tokens[column_of(key)] : column_of(key)});
  }
  return ranked;
}

class WideRow {
 public:
  // `logits` has been cut to top_k.
  WideRow(std::span<const float> logits, const Token* column_tokens, const SamplingSettings& settings, int position)
      : logits_(logits),
        column_tokens_(column_tokens),
        settings_(settings),
        position_(position),
        scale_(static_cast<float>(kLog2E / temperature_of(settings))),
        lead_(largest_logit(logits)) {}

  [[nodiscard]] Token draw() const {
    if (lead_ == -HUGE_VALF) return kNone;
    if (!(scale_ >= kLeastWeightScale)) return draw_slowly();
    const RankKey first =
        rank_key(lead_, static_cast<int>(std::find(logits_.begin(), logits_.end(), lead_) - logits_.begin()));
    double line = 0;
    // A winner that top_p cuts takes all later ranks with it, and the race is run again without them.
    for (RankKey floor = rank_key(-FLT_MAX, kMaxSampleColumns - 1);;) {
      const RankKey winner = race(first, floor);
      if (winner == first || !cuts_by_top_p(settings_)) return token_at(column_of(winner));
      if (line == 0) line = settings_.top_p * weight_sum(logits_, lead_, scale_);
      const double before = weight_before(winner);
      if (before < line * (1 - kFloatShareError)) return token_at(column_of(winner));
      if (before < line * (1 + kFloatShareError)) return draw_slowly();
      floor = winner + 1;
    }
  }

 private:
  [[nodiscard]] Token token_at(int column) const { return column_tokens_ != nullptr ? column_tokens_[column] : column; }

  [[nodiscard]] Token draw_slowly() const {
    const auto last = std::find_if(logits_.rbegin(), logits_.rend(), [](float logit) { return logit > -HUGE_VALF; });
    return draw_ranked(rank_logits(logits_.first(logits_.rend() - last), column_tokens_), settings_, position_);
  }

  [[nodiscard]] double weight_before(RankKey key) const {
    const float logit = logit_of(key);
    const auto equals = static_cast<double>(std::count(logits_.begin(), logits_.begin() + column_of(key), logit));
    return weight_sum(logits_, lead_, scale_, std::nextafter(logit, HUGE_VALF)) +
           equals * portable_exp((double{logit} - lead_) / temperature_of(settings_));
  }

  // The winner among the keys from `floor` up that min_p keeps.
  [[nodiscard]] RankKey race(RankKey first, RankKey floor) const {
    const double temperature = temperature_of(settings_);
    const double lead = lead_ / temperature;
    const double line = min_p_line(settings_, lead);
    const uint64_t position = position_key(settings_.seed, position_);
    const double lead_noise = noise_of(token_key(position, token_at(column_of(first))));
    const float least = logit_of(floor);
    RankKey winner = first;
    double best = lead + lead_noise;
    auto bar = static_cast<float>(lead_noise * kLog2E);  // the score to beat, in bits above the lead's x
    for (int start = 0; start < std::ssize(logits_); start += kSampleBlock) {
      float weights[kSampleBlock];
      simd().weigh_logits(&logits_[start], {lead_, scale_, bar}, weights);
      for (int column = start; column < start + kSampleBlock; ++column) {
        if (logits_[column] < least) continue;
        const uint64_t key = token_key(position, token_at(column));
        if (surely_loses(key, weights[column - start])) continue;
        const RankKey rank = rank_key(logits_[column], column);
        const double x = logits_[column] / temperature;
        const double score = x + noise_of(key);
        if (rank < floor || x < line || score < best || (score == best && rank < winner)) continue;
        best = score;
        winner = rank;
        if (std::abs(lead) < kFineScoreLimit) bar = static_cast<float>((best - lead) * kLog2E);
      }
    }
    return winner;
  }

  std::span<const float> logits_;
  const Token* column_tokens_;
  const SamplingSettings& settings_;
  int position_;
  float scale_;
  float lead_;
};

Token draw_adjusted(std::span<float> logits, const Token* column_tokens, const SamplingSettings& settings,
                    int position) {
  const int top_k = is_greedy(settings) ? 1 : settings.top_k;
  if (top_k > 0 && top_k <= kMostSortedRanks) {
    return draw_ranked(best_ranks(logits, top_k, column_tokens), settings, position);
  }
  if (top_k > 0 && top_k < std::ssize(logits)) {
    const std::vector<RankKey> kept = best_keys(logits, top_k);
    std::fill(logits.begin(), logits.end(), -HUGE_VALF);
    for (const RankKey key : kept) logits[column_of(key)] = logit_of(key);
  }
  return WideRow(logits, column_tokens, settings, position).draw();
}

// `logits` are the adjusted ones, from which `drawn` was drawn.
void rescore(std::span<const float> logits, const LaneRule& rule, Drawn& drawn, std::span<Drawn> top) {
  const SamplingSettings& settings = rule.settings;
  const double temperature = reporting_temperature(settings);
  const float lead = largest_logit(logits);
  const auto gap = [&](float logit) { return (double{logit} - lead) / temperature; };
  std::vector<Candidate> ranked;
  double total = 0;
  if (reports_cuts(rule) && (settings.top_k > 0 || cuts_by_top_p(settings) || settings.min_p > 0)) {
    ranked = best_ranks(logits, settings.top_k > 0 ? settings.top_k : static_cast<int>(logits.size()), nullptr);
    if (cuts_by_top_p(settings)) {
      const std::vector<double> totals = top_p_totals(ranked, settings);
      ranked.resize(
          std::min<size_t>(std::ranges::lower_bound(totals, settings.top_p) - totals.begin() + 1, ranked.size()));
    }
    const double line = min_p_line(settings, lead / temperature);
    std::erase_if(ranked, [&](const Candidate& one) { return one.logit / temperature < line; });
    for (const Candidate& one : ranked) total += portable_exp(gap(one.logit));
  } else {
    if (!top.empty()) ranked = best_ranks(logits, static_cast<int>(top.size()), nullptr);
    total = weight_sum(logits, lead, static_cast<float>(kLog2E / temperature));
  }
  const auto scored = [&](Token token) {
    return Drawn{token, static_cast<float>(gap(logits[token]) - portable_log(total))};
  };
  drawn = scored(drawn.token);
  for (size_t rank = 0; rank < top.size(); ++rank)
    top[rank] = rank < ranked.size() ? scored(ranked[rank].token) : Drawn{kNone, -HUGE_VALF};
}

}  // namespace

void cpu_sample(const Sampling& sampling, RowsView logits, int row) {
  const Draw& draw = sampling.draws[row];
  if (draw.segment == kNone) return;
  const Bf16* own = logits.row(row);
  const Token* tokens = sampling.column_tokens;
  thread_local std::vector<float> storage;
  storage.resize(round_up(logits.width, kSampleBlock));
  const std::span<float> values = storage;
  simd().widen(own, logits.width, values.data());
  std::fill(values.begin() + logits.width, values.end(), -HUGE_VALF);
  for (int column = 0; tokens != nullptr && column < logits.width; ++column) {
    if (tokens[column] == kNone) values[column] = -HUGE_VALF;
  }

  const float lead = largest_logit(values);
  const double sum = weight_sum(values, lead, static_cast<float>(kLog2E));
  const bool broken = std::isnan(sum);  // from NaN, from +infinity, or from a row that is all -infinity
  const double log_sum = broken ? 0 : portable_log(sum);
  const auto logprob = [&](double logit) { return static_cast<float>(logit - lead - log_sum); };

  if (sampling.top != nullptr && draw.top_logprobs > 0) {
    const int count = std::min(draw.top_logprobs, kMaxTopLogprobs);
    const std::vector<Candidate> best = broken ? std::vector<Candidate>{} : best_ranks(values, count, tokens);
    for (int rank = 0; rank < count; ++rank) {
      sampling.top[row * kMaxTopLogprobs + rank] =
          rank < std::ssize(best) ? Drawn{best[rank].token, logprob(best[rank].logit)} : Drawn{kNone, -HUGE_VALF};
    }
  }
  sampling.drawn[row] = {kNone, 0};
  if (broken) return;
  Token token = draw.forced;
  if (token == kNone) {
    adjust_logits(sampling, draw, values.first(logits.width));
    token = draw_adjusted(values, tokens, sampling.rules[draw.segment].settings, draw.position);
  }
  if (token == kNone) return;
  const auto column = tokens != nullptr ? std::find(tokens, tokens + logits.width, token) - tokens : token;
  if (column >= 0 && column < logits.width) sampling.drawn[row] = {token, logprob(to_float(own[column]))};
  const LaneRule& rule = sampling.rules[draw.segment];
  if (!sampling.rescores || rule.logprobs_mode == LogprobsMode::kRaw || draw.forced != kNone) return;
  simd().widen(own, logits.width, values.data());  // a wide draw has cut them
  adjust_logits(sampling, draw, values.first(logits.width));
  rescore(values, rule, sampling.drawn[row],
          {sampling.top + row * kMaxTopLogprobs, static_cast<size_t>(draw.top_logprobs)});
}

void cpu_run(Context& work, const op::Sample& call) {
  if (work.reserving) return;
  work.pool.run(call.logits.count, int64_t{8} * call.logits.width,
                [&](int row, int /*thread*/) { cpu_sample(call.sampling, call.logits, row); });
}

}  // namespace lockstep
