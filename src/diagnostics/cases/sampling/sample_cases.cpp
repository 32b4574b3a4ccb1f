// The sampler's fast paths against the slow rule. Tokens must be equal; log-probabilities are within fp32's error.
#include <algorithm>
#include <functional>
#include <numeric>

#include "diagnostics/cases/cases.h"
#include "diagnostics/cases/sampling/sample_rig.h"

namespace lockstep::contract {
namespace {

constexpr uint64_t kKeyOfOne = ~uint64_t{0};

struct LogitShape {
  const char* name;
  float deviation;
  float step;  // logits are multiples of this, which makes ties; 0 for none
};
constexpr std::array<LogitShape, 4> kLogitShapes = {
    {{"peaked", 12, 0}, {"flat", 1, 0}, {"tied", 2, 1}, {"equal", 0, 0}}};

class SampleRowMaker {
 public:
  explicit SampleRowMaker(int width) : width_(width) {}

  uint64_t bits() { return recipe_random(width_, count_++); }
  int below(int limit) { return static_cast<int>(bits() % limit); }
  [[nodiscard]] int width() const { return width_; }

  SampleRow row(const LogitShape& shape, SamplingSettings settings) {
    settings.seed = bits();
    SampleRow made{fmt::format("{} logits, temperature {}, top_k {}, top_p {}, min_p {}", shape.name,
                               settings.temperature, settings.top_k, settings.top_p, settings.min_p),
                   std::vector<Bf16>(width_), settings, below(1 << 18)};
    for (Bf16& logit : made.logits) {
      const uint64_t word = bits();  // eight bytes, whose sum is near normal
      float sum = -1020;
      for (int shift = 0; shift < 64; shift += 8) sum += static_cast<float>((word >> shift) & 0xFF);
      const float value = sum / 209 * shape.deviation;
      logit = to_bf16(shape.step > 0 ? std::round(value / shape.step) * shape.step : value);
    }
    return made;
  }

 private:
  int width_;
  uint64_t count_ = 0;
};

std::vector<Candidate> ranks_of(const SampleRow& row) {
  std::vector<float> values(row.logits.size());
  std::ranges::transform(row.logits, values.begin(), [](Bf16 logit) { return to_float(logit); });
  return rank_logits(values);
}

// Every kind of logits under every kind of setting.
std::vector<SampleRow> setting_rows(SampleRowMaker& maker) {
  const std::vector<SamplingSettings> all = {
      {.temperature = 0},
      {.top_p = 0.95, .top_k = 20},
      {.temperature = 0.7, .top_p = 0.5, .min_p = 0.05, .top_k = 300},
      {.temperature = 2, .top_k = 512},
      {.temperature = 1.5, .top_p = 0.8, .top_k = 513},
      {.top_p = 0.9, .top_k = maker.width() / 2},
      {.top_p = 0.6, .top_k = maker.width()},
      {},
      {.top_p = 0.95},
      {.temperature = 4, .top_p = 0.1},
      {.temperature = 1.3, .min_p = 0.02},
      {.temperature = 1e-40, .top_p = 0.95},
      {.temperature = 1e300, .top_p = 0.5},
  };
  std::vector<SampleRow> rows;
  for (const LogitShape& shape : kLogitShapes) {
    for (const SamplingSettings& settings : all) {
      rows.push_back(maker.row(shape, settings));
      rows.back().top_logprobs = std::array{0, 0, 1, kMaxTopLogprobs}[maker.below(4)];
    }
  }
  return rows;
}

// Infinite noise is put on one rank, so the draw tells whether top_p keeps it, and top_p on the edge before that rank.
std::vector<SampleRow> edge_rows(SampleRowMaker& maker) {
  std::vector<SampleRow> rows;
  for (const LogitShape& shape : kLogitShapes) {
    for (const int top_k : {20, 300, 700, 0}) {
      SampleRow row = maker.row(shape, {.temperature = 1.7, .top_k = top_k});
      const std::vector<Candidate> ranked = ranks_of(row);
      const std::vector<double> totals = top_p_totals(ranked, row.settings);
      const int inside = static_cast<int>(std::ranges::lower_bound(totals, 0.999) - totals.begin());
      const int rank = std::min(1 + maker.below(std::max(inside, 1)), static_cast<int>(ranked.size()) - 1);
      const double edge = totals[std::max(rank - 1, 0)];
      row.settings.seed = seed_with_key(kKeyOfOne, row.position, ranked[rank].token);
      for (const double top_p : {edge, std::nextafter(edge, 1.0), edge * (1 - 1e-7), edge * (1 + 1e-7)}) {
        rows.push_back(row);
        rows.back().settings.top_p = top_p;
        rows.back().name += fmt::format(", then top_p {:a} at rank {}", top_p, rank);
      }
    }
  }
  return rows;
}

// Two tied tokens share all the weight, or all but its last bits, and top_p is a half.
std::vector<SampleRow> halved_rows(SampleRowMaker& maker) {
  std::vector<SampleRow> rows;
  for (const float lead : {36.0F, 40.0F, 43.0F, 47.0F, 60.0F, 900.0F}) {
    SampleRow& row = rows.emplace_back(maker.row(kLogitShapes[1], {.top_p = 0.5}));
    row.logits.front() = row.logits.back() = to_bf16(lead);
    row.settings.seed = seed_with_key(kKeyOfOne, row.position, maker.width() - 1);
    row.name += fmt::format(", two at {}", lead);
  }
  return rows;
}

// One token has u = 1 or nearly, and trails the lead by less or more than any finite noise can make up.
std::vector<SampleRow> lucky_rows(SampleRowMaker& maker) {
  std::vector<SampleRow> rows;
  for (const float gap : {19.0F, 23.0F, 34.0F, 37.0F, 500.0F, 3e38F, HUGE_VALF}) {
    for (const uint64_t key : {kKeyOfOne, kKeyOfOne << 12, kKeyOfOne << 33}) {
      SampleRow row = maker.row(kLogitShapes[1], {.min_p = rows.size() % 4 == 3 ? 1e-12 : 0});
      const Token lucky = maker.below(maker.width());
      row.logits[maker.below(maker.width())] = to_bf16(20);
      row.logits[lucky] = to_bf16(20 - gap);
      row.settings.seed = seed_with_key(key, row.position, lucky);
      row.name += fmt::format(", key {:x} at {} under the lead", key, gap);
      rows.push_back(std::move(row));
    }
  }
  return rows;
}

// Bias and penalties on the best tokens and on random ones, with and without masks.
std::vector<SampleRow> adjusted_rows(SampleRowMaker& maker) {
  std::vector<SampleRow> rows = setting_rows(maker);
  for (SampleRow& row : rows) {
    row.settings.repetition_penalty = 1.3F;
    row.settings.frequency_penalty = 1.2F;
    row.settings.presence_penalty = -0.5F;
    const auto best = static_cast<Token>(std::ranges::max_element(row.logits, {}, to_float) - row.logits.begin());
    const int one_in = std::array{1, 9, 400}[maker.below(3)];
    for (Token token = 0; token < maker.width(); ++token) {
      if (token != best && maker.below(one_in) != 0) continue;
      const float bias = maker.below(50) == 0 ? -HUGE_VALF : static_cast<float>(maker.below(2001) - 1000) / 333;
      row.adjustments.push_back({token, bias, maker.below(3), maker.below(2)});
    }
    row.drafts_before.assign(maker.below(4), best);
    const int sparseness = std::array{0, 1, 8}[maker.below(3)];
    if (sparseness > 0) row.mask.assign(ceil_div(maker.width(), 32), ~0U);
    for (uint32_t& word : row.mask) {
      for (int step = 0; step < sparseness; ++step) word &= static_cast<uint32_t>(maker.bits());
    }
  }
  return rows;
}

// Rows that draw nothing or hold extreme values, between ordinary ones.
std::vector<SampleRow> odd_rows(SampleRowMaker& maker) {
  std::vector<SampleRow> rows;
  for (const int top_k : {1, 20, 0}) {
    const auto add = [&](const char* name) -> SampleRow& {
      SampleRow& row = rows.emplace_back(maker.row(kLogitShapes[0], {.top_p = 0.9, .top_k = top_k}));
      row.name += fmt::format(", {}", name);
      row.top_logprobs = 3;
      return row;
    };
    const auto fill = [&](const char* name, float even, float odd) {
      std::vector<Bf16>& logits = add(name).logits;
      for (size_t column = 0; column < logits.size(); ++column) logits[column] = to_bf16(column % 2 == 0 ? even : odd);
    };
    add("NaN").logits.back() = to_bf16(NAN);
    add("plain");
    add("infinity").logits[0] = to_bf16(HUGE_VALF);
    add("dead").dead = true;
    add("scored").forced = maker.below(maker.width());
    add("all masked").mask.assign(ceil_div(maker.width(), 32), 0);
    add("min_p 1").settings.min_p = 1;
    fill("nothing finite", -HUGE_VALF, -HUGE_VALF);
    fill("subnormal", 1e-40F, 1e-39F);
    fill("both zeros", -0.0F, 0.0F);
    fill("huge", -3e38F, 3e38F);
  }
  return rows;
}

void expect_by_rule(Trial& trial, const std::string& what, Drawn found, Drawn expected) {
  // The sum's error, and the rounding of two subtractions and a logarithm.
  const double bound = kFloatShareError / 2 + std::abs(expected.logprob) * 0x1p-21;
  const double error = found.logprob == expected.logprob ? 0 : std::abs(double{found.logprob} - expected.logprob);
  if (found.token == expected.token && error <= bound) {
    trial.worst_error = std::max(trial.worst_error, error / bound);
    return;
  }
  trial.breach(Gate::kReference, "{}: expected token {} at {}, found {} at {}", what, expected.token, expected.logprob,
               found.token, found.logprob);
}

bool same_sample_bits(const SampleResult& a, const SampleResult& b) {
  return std::ranges::equal(std::as_bytes(std::span(&a, 1)), std::as_bytes(std::span(&b, 1)));
}

using MakeSampleRows = std::vector<SampleRow> (*)(SampleRowMaker&);
using SampleFault = std::function<void(SampleRow& row, int place)>;

class SampleCheck {
 public:
  SampleCheck(Trial& trial, int width, MakeSampleRows make, bool drafts, SampleFault fault = {})
      : trial_(trial), fault_(std::move(fault)) {
    SampleRowMaker maker(width);
    rows_ = make(maker);
    for (int column = 0; drafts && column < width; ++column) {
      tokens_.push_back(maker.below(7) == 0 ? kNone : 3 * (width - column));
    }
    std::vector<int> all(rows_.size());
    std::iota(all.begin(), all.end(), 0);
    results_ = run(all);
    trial.note_bits(std::as_bytes(std::span(results_)));
  }

  void against_rule() const {
    const std::vector<SampleResult> expected = sample_by_rule(trial_.pool, rows_, tokens_);
    for (size_t row = 0; row < rows_.size(); ++row) {
      expect_by_rule(trial_, rows_[row].name, results_[row].drawn, expected[row].drawn);
      for (int rank = 0; rank < rows_[row].top_logprobs; ++rank) {
        expect_by_rule(trial_, fmt::format("{}, top {}", rows_[row].name, rank), results_[row].top[rank],
                       expected[row].top[rank]);
      }
    }
  }

  // `count` rows from `first` on, round and round, must have the bits that they had in the first batch.
  void again(Gate gate, int first, int count) const {
    std::vector<int> chosen(count);
    for (int place = 0; place < count; ++place) chosen[place] = (first + place) % static_cast<int>(rows_.size());
    const std::vector<SampleResult> results = run(chosen);
    for (int place = 0; place < count; ++place) {
      if (same_sample_bits(results[place], results_[chosen[place]])) continue;
      return trial_.breach(gate, "{}: other bits at place {}", rows_[chosen[place]].name, place);
    }
  }

  [[nodiscard]] int rows() const { return static_cast<int>(rows_.size()); }

 private:
  [[nodiscard]] std::vector<SampleResult> run(const std::vector<int>& chosen) const {
    std::vector<SampleRow> batch;
    for (const int row : chosen) {
      batch.push_back(rows_[row]);
      if (fault_) fault_(batch.back(), static_cast<int>(batch.size()) - 1);
    }
    trial_.shape = fmt::format("{} rows of {}", batch.size(), batch[0].logits.size());
    return sample_on_backend(trial_, batch, tokens_);
  }

  Trial& trial_;
  SampleFault fault_;
  std::vector<SampleRow> rows_;
  std::vector<Token> tokens_;
  std::vector<SampleResult> results_;
};

void check_sample_batches(Trial& trial) {
  const SampleCheck check(trial, 1100, adjusted_rows, false);
  for (const int count : {1, 64, 65, 511, 512, 513, 1536, 4218}) {
    if (count <= trial.settings.max_rows) check.again(Gate::kInvariance, count, count);
  }
  for (const uint8_t dirt : {0x00, 0x7F, 0x80, 0x3C}) {
    trial.dirt = dirt;
    check.again(Gate::kRepeat, 0, check.rows());
  }
}

void check_sample_containment(Trial& trial) {
  const SampleCheck check(trial, 1100, odd_rows, false);
  for (int row = 0; row < check.rows(); ++row) check.again(Gate::kContainment, row, 1);
}

}  // namespace

void add_sample_cases(Cases& cases) {
  const auto add = [&](const char* name, MakeSampleRows make, bool drafts = false) {
    cases.add(fmt::format("sample/{}", name), [=](Trial& trial) {
      for (const int width : {1, 7, 300, 1025, 20011}) SampleCheck(trial, width, make, drafts).against_rule();
    });
    if (!cases.published) return;
    cases.add(fmt::format("sample/{}, published", name), [=](Trial& trial) {
      const SampleCheck check(trial, drafts ? 70016 : 248320, make, drafts);
      check.against_rule();
      check.again(Gate::kInvariance, check.rows() - 2, 1);
    });
  };
  add("settings", setting_rows);
  cases.slow = true;
  add("draft vocabulary", setting_rows, true);
  add("top_p edges", edge_rows);
  add("top_p between ties", halved_rows);
  add("u = 1", lucky_rows);
  add("bias, penalties and masks", adjusted_rows);
  add("odd rows", odd_rows);
  cases.add("sample/batches", check_sample_batches);
  cases.add("sample/containment", check_sample_containment);

  cases.add_control("sample/a position one too far", Gate::kReference, [](Trial& trial) {
    SampleCheck(trial, 300, setting_rows, false, [](SampleRow& row, int) { ++row.position; }).against_rule();
  });
  cases.add_control("sample/top_p one bit too high", Gate::kReference, [](Trial& trial) {
    const auto fault = [](SampleRow& row, int) { row.settings.top_p = std::nextafter(row.settings.top_p, 1.0); };
    SampleCheck(trial, 300, edge_rows, false, fault).against_rule();
  });
  cases.add_control("sample/a seed that follows the row's place", Gate::kInvariance, [](Trial& trial) {
    const auto fault = [](SampleRow& row, int place) { row.settings.seed += place; };
    SampleCheck(trial, 300, setting_rows, false, fault).again(Gate::kInvariance, 13, 26);
  });
}

}  // namespace lockstep::contract
