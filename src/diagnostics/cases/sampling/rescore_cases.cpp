// Log-probabilities after the penalties, the temperature and the cuts.
#include "diagnostics/cases/cases.h"
#include "diagnostics/contract/activations.h"
#include "diagnostics/contract/inputs.h"
#include "ops/sampler_rule.h"

namespace lockstep::contract {
namespace {

constexpr int kRescoredTop = 5;

// Straight from the definition, over sorted ranks.
std::vector<double> kept_logprobs(std::span<const Candidate> ranked, const LaneRule& rule) {
  const SamplingSettings& settings = rule.settings;
  const bool cuts = rule.logprobs_mode == LogprobsMode::kProcessed && settings.temperature > 0;
  if (cuts && settings.top_k > 0) ranked = ranked.first(std::min<size_t>(ranked.size(), settings.top_k));
  std::vector<double> scores;
  double all = 0;
  for (const Candidate& one : ranked)
    all += std::exp(
        scores.emplace_back((one.logit - ranked[0].logit) / (settings.temperature > 0 ? settings.temperature : 1)));
  double total = 0;
  size_t kept = 0;
  while (kept < scores.size() && !(cuts && (total >= settings.top_p * all || std::exp(scores[kept]) < settings.min_p)))
    total += std::exp(scores[kept++]);
  scores.resize(kept);
  for (double& score : scores) score -= std::log(total);
  return scores;
}

void check_rescoring(Trial& trial, int columns) {
  const std::vector<Adjustment> adjustments = {{3, 9, 0, 0}, {7, 12, 2, 1}, {columns - 1, -HUGE_VALF, 0, 0}};
  std::vector<LaneRule> rules;
  std::vector<Draw> draws;
  for (const SamplingSettings& settings :
       std::initializer_list<SamplingSettings>{{.temperature = 0, .top_k = 2},
                                               {.temperature = 0.7},
                                               {.temperature = 1.3, .top_p = 0.9, .top_k = 20},
                                               {.temperature = 2, .top_p = 0.8},
                                               {.temperature = 1, .min_p = 0.05, .frequency_penalty = 1},
                                               {.top_k = 1}}) {
    for (const LogprobsMode mode : {LogprobsMode::kTempered, LogprobsMode::kProcessed}) {
      draws.push_back({.segment = static_cast<int>(rules.size()), .position = 5, .top_logprobs = kRescoredTop});
      rules.push_back({.settings = settings, .adjustments = 3, .logprobs_mode = mode});
    }
  }
  const auto count = static_cast<int>(draws.size());
  const auto fill = [](int row, std::span<Bf16> values) {
    fill_with_noise(row / 2, values);
    for (Bf16& value : values) value = to_bf16(3 * to_float(value));
  };
  GuardedRows logits(trial, {"logits", columns}, count, true, fill);
  const GuardedBytes tables[] = {guarded(trial, "draws", draws), guarded(trial, "rules", rules),
                                 guarded(trial, "adjustments", adjustments)};
  const GuardedBytes drawn(trial, "drawn", count * sizeof(Drawn));
  const GuardedBytes top(trial, "top", count * sizeof(Drawn) * kMaxTopLogprobs);
  const Sampling sampling{.draws = tables[0].data<Draw>(),
                          .rules = tables[1].data<LaneRule>(),
                          .adjustments = tables[2].data<Adjustment>(),
                          .drawn = drawn.data<Drawn>(),
                          .top = top.data<Drawn>(),
                          .rescores = true};
  trial.launch([&] { trial.backend.ops.run(op::Sample{sampling, logits.view()}); });
  logits.collect();
  const std::vector<Drawn> found = drawn.read<Drawn>();
  const std::vector<Drawn> found_top = top.read<Drawn>();
  trial.note_bits(std::as_bytes(std::span(found)));

  for (int row = 0; row < count; ++row) {
    std::vector<Bf16> stored(columns);
    fill(row, stored);
    std::vector<float> values = to_floats(stored);
    adjust_logits({.rules = rules.data(), .adjustments = adjustments.data()}, draws[row], values);
    const std::vector<Candidate> ranked = rank_logits(values);
    const std::vector<double> expected = kept_logprobs(ranked, rules[row]);
    const auto expect = [&](Drawn given, size_t rank) {
      const Drawn wanted =
          rank < expected.size() ? Drawn{ranked[rank].token, static_cast<float>(expected[rank])} : Drawn{kNone};
      if (given.token == wanted.token && (given.token == kNone || std::abs(given.logprob - wanted.logprob) < 1e-4))
        return;
      trial.breach(Gate::kReference, "row {}, rank {}: token {} at {}, not {} at {}", row, rank, given.token,
                   given.logprob, wanted.token, wanted.logprob);
    };
    const Token token = draw_ranked(ranked, rules[row].settings, draws[row].position);
    expect(found[row], std::ranges::find(ranked, token, &Candidate::token) - ranked.begin());
    for (int rank = 0; rank < kRescoredTop; ++rank) expect(found_top[row * kMaxTopLogprobs + rank], rank);
  }
}

}  // namespace

void add_rescore_cases(Cases& cases) {
  cases.add("sample/rescored 301", [](Trial& trial) { check_rescoring(trial, 301); });
  if (cases.published) cases.add("sample/rescored published", [](Trial& trial) { check_rescoring(trial, 248320); });
}

}  // namespace lockstep::contract
