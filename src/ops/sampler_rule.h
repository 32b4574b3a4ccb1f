// The keyed sampler: a token is a function of a row's logits, the settings, the seed and the position.
// Here are the parts that the backends share, and the slow rule whose result each of their fast paths must give.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include "base/portable_math.h"
#include "ops/sampling.h"
#include "ops/tensor.h"

namespace lockstep {

LOCKSTEP_HOST_DEVICE inline uint64_t mix_bits(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL;
  return x ^ (x >> 31);
}

// What the keys of all tokens at one position share.
LOCKSTEP_HOST_DEVICE inline uint64_t position_key(uint64_t seed, int32_t position) {
  return mix_bits(mix_bits(seed + 0x9E3779B97F4A7C15ULL) ^ (static_cast<uint64_t>(position) * 0xD1B54A32D192ED03ULL));
}

LOCKSTEP_HOST_DEVICE inline uint64_t token_key(uint64_t position_key, Token token) {
  return mix_bits(position_key ^ static_cast<uint32_t>(token));
}

// In (0, 1]: the sum rounds up to 1 for the highest keys.
LOCKSTEP_HOST_DEVICE inline double uniform_of(uint64_t key) {
  return fma(static_cast<double>(key >> 11), 0x1p-53, 0x1p-54);
}

// Gumbel noise: +infinity where the uniform is 1, and otherwise at most 36.05.
LOCKSTEP_HOST_DEVICE inline double noise_of(uint64_t key) { return -portable_log(-portable_log(uniform_of(key))); }

// Whether a token surely loses to a score that is d above its own x, given `weight` within 1% of exp(-d), or 0 if
// that is under 2^-100. To win it needs 1 - u <= exp(-d), and the key's high word bounds 1 - u from below. That bound
// is 0 wherever u may be 1, so infinite noise is never ruled out.
LOCKSTEP_HOST_DEVICE inline bool surely_loses(uint64_t key, float weight) {
  return static_cast<float>(~static_cast<uint32_t>(key >> 32)) > weight * 0x1.1p32F;
}

// Under this magnitude, x + noise rounds by far less than the slack in `surely_loses`. Above it scores that differ can
// round to a tie, so a token may only be ruled out against the first rank, which wins ties.
inline constexpr double kFineScoreLimit = 0x1p30;

// The relative error allowed for a share of the row's weight that was summed in fp32. A weight's exponent is rounded
// three times and averages under 21 bits (3e-6), 2^x is within 3e-7, and a value passes under 64 additions (4e-6);
// the share has two such sums.
inline constexpr double kFloatShareError = 2e-5;

// fp32 weights are 2^((logit - lead) * scale). Under this scale, a difference that overflowed could still have counted.
inline constexpr float kLeastWeightScale = 0x1p-100F;

LOCKSTEP_HOST_DEVICE inline double temperature_of(const SamplingSettings& settings) {
  return settings.temperature > 1e-6 ? settings.temperature : 1e-6;
}

LOCKSTEP_HOST_DEVICE inline bool is_greedy(const SamplingSettings& settings) {
  return settings.temperature <= 0 || settings.top_k == 1;
}

LOCKSTEP_HOST_DEVICE inline bool cuts_by_top_p(const SamplingSettings& settings) {
  return settings.top_p > 0 && settings.top_p < 1;
}

LOCKSTEP_HOST_DEVICE inline double reporting_temperature(const SamplingSettings& settings) {
  return settings.temperature > 0 ? temperature_of(settings) : 1;
}

LOCKSTEP_HOST_DEVICE inline bool reports_cuts(const LaneRule& rule) {
  return rule.logprobs_mode == LogprobsMode::kProcessed && rule.settings.temperature > 0;
}

// The least x that min_p keeps, given the first rank's.
LOCKSTEP_HOST_DEVICE inline double min_p_line(const SamplingSettings& settings, double lead) {
  return settings.min_p > 0 ? lead + portable_log(settings.min_p) : -HUGE_VAL;
}

// A logit after its bias and penalties, in fp32. Overflow stops at the largest float, and NaN forbids the token.
LOCKSTEP_HOST_DEVICE inline float adjusted_logit(float logit, const Adjustment& adjustment,
                                                 const SamplingSettings& settings, const Draw& draw,
                                                 const RowInfo* rows) {
  int count = adjustment.reply_count;
  for (int back = 0; back < draw.drafts_before; ++back)
    count += rows[draw.row - back].token == adjustment.token ? 1 : 0;
  logit += adjustment.bias;
  if (count > 0 || adjustment.in_prompt != 0) {
    logit = logit > 0 ? logit / settings.repetition_penalty : logit * settings.repetition_penalty;
  }
  if (count > 0) {
    logit -= settings.frequency_penalty * static_cast<float>(count);
    logit -= settings.presence_penalty;
  }
  if (logit > FLT_MAX) return FLT_MAX;
  return logit >= -FLT_MAX ? logit : -HUGE_VALF;
}

// A logit and its column as one integer: the greater key has the earlier rank.
using RankKey = uint64_t;
inline constexpr int kRankColumnBits = 20;
inline constexpr int kMaxSampleColumns = 1 << kRankColumnBits;

LOCKSTEP_HOST_DEVICE inline RankKey rank_key(float logit, int column) {
  const uint32_t bits = bits_of(logit + 0.0F);  // the two zeros are equal
  const uint32_t ordered = (bits >> 31) != 0 ? ~bits : bits | 0x80000000U;
  return (RankKey{ordered} << kRankColumnBits) | static_cast<uint32_t>(kMaxSampleColumns - 1 - column);
}

LOCKSTEP_HOST_DEVICE inline float logit_of(RankKey key) {
  const auto ordered = static_cast<uint32_t>(key >> kRankColumnBits);
  return float_from_bits((ordered >> 31) != 0 ? ordered & 0x7FFFFFFFU : ~ordered);
}

LOCKSTEP_HOST_DEVICE inline int column_of(RankKey key) {
  return kMaxSampleColumns - 1 - static_cast<int>(key & (kMaxSampleColumns - 1));
}

inline constexpr int kPairwiseLeaf = 128;

LOCKSTEP_HOST_DEVICE inline double pairwise_leaf_sum(const double* values, int count) {
  const int body = count & ~7;
  double sums[8] = {};
  for (int first = 0; first < body; first += 8) {
    for (int i = 0; i < 8; ++i) sums[i] += values[first + i];
  }
  double total = ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
  for (int i = body; i < count; ++i) total += values[i];
  return total;
}

// A sum in NumPy's pairwise order. `leaf(first, count)` points at the next values, at most kPairwiseLeaf of them.
template <typename Leaf>
LOCKSTEP_HOST_DEVICE double pairwise_sum(int count, Leaf leaf) {
  constexpr int kDepth = 16;  // enough for kMaxSampleColumns
  double left_sums[kDepth];
  int right_counts[kDepth];  // 0 once the right half has been entered
  int depth = 0;
  for (int first = 0;;) {
    for (; count > kPairwiseLeaf; ++depth) {
      const int left = (count / 2) & ~7;
      right_counts[depth] = count - left;
      count = left;
    }
    double sum = pairwise_leaf_sum(leaf(first, count), count);
    first += count;
    for (; depth > 0 && right_counts[depth - 1] == 0; --depth) sum = left_sums[depth - 1] + sum;
    if (depth == 0) return sum;
    left_sums[depth - 1] = sum;
    count = right_counts[depth - 1];
    right_counts[depth - 1] = 0;
  }
}

struct Candidate {
  float logit = 0;
  Token token = 0;
};

// The tokens that are not at -infinity, best first, the lower column first among equals.
std::vector<Candidate> rank_logits(std::span<const float> logits, const Token* column_tokens = nullptr);

// The running totals that top_p is compared with, one for each rank that top_k keeps.
std::vector<double> top_p_totals(std::span<const Candidate> ranked, const SamplingSettings& settings);

// The rule, from the ranks on. kNone if there are none.
Token draw_ranked(std::span<const Candidate> ranked, const SamplingSettings& settings, int32_t position);

// Applies a draw's bias, penalties and mask to its row. Like `sample_slowly`, it reads host memory.
void adjust_logits(const Sampling& sampling, const Draw& draw, std::span<float> logits);

// One row of Backend::sample, with a full sort and a float64 log-sum-exp. Entries of `top` for which the row has no
// token are {kNone, -infinity}.
void sample_slowly(const Sampling& sampling, RowsView logits, int row);

}  // namespace lockstep
