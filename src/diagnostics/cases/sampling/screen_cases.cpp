// Draws through lm_head's screen, against draws from the full product.
#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "diagnostics/cases/cases.h"
#include "diagnostics/cases/sampling/sample_rig.h"
#include "diagnostics/contract/inputs.h"

namespace lockstep::contract {
namespace {

enum class Vocabulary : int {
  kNormal,
  kNearTies,  // rows that differ by far less than the screen's step
  kFlat,      // equal rows
  kAligned,   // what the screen drops of each weight has the sign of the input, or the other: the bound is reached
  kUneven,    // rows of zeros, rows with one large weight, and sizes from 2^-70 to 2^20
  kBroken,    // a NaN
};

constexpr std::array<SamplingSettings, 7> kScreenedSettings = {{{.temperature = 0},
                                                                {.temperature = 1, .top_p = 0.95, .top_k = 20},
                                                                {.temperature = 1},
                                                                {.temperature = 50, .top_k = 64},
                                                                {.temperature = 1e-4},
                                                                {.temperature = 9, .min_p = 0.9, .top_k = 2},
                                                                {.temperature = 16}}};

class ScreenRig {
 public:
  ScreenRig(Trial& trial, Vocabulary kind, int tokens, int width)
      : trial_(trial), kind_(kind), tokens_(tokens), width_(width), weights_(static_cast<size_t>(tokens) * width) {
    signs_ = dice_.normals(width, 0, 1);
    trial.pool.run(tokens, width, [&](int token, int /*thread*/) { fill_weights(token); });
    if (kind == Vocabulary::kBroken) weights_[weights_.size() / 3] = to_bf16(NAN);
    const MatrixSource source{.name = "lm_head",
                              .rows = tokens,
                              .columns = width,
                              .codes = {.mapped = reinterpret_cast<const std::byte*>(weights_.data()),
                                        .size_bytes = weights_.size() * sizeof(Bf16)}};
    matrix_ = trial.backend.weights.load({&source, 1}, {});
    screen_ = trial.backend.weights.make_screen(*matrix_, RunKind::kReal);
  }

  void check(int count) {
    trial_.shape = fmt::format("{} rows", count);
    std::vector<Bf16> values(static_cast<size_t>(count) * width_);
    for (int row = 0; row < count; ++row) fill_input(row, std::span(values).subspan(row * width_, width_));
    const GuardedBytes input = guarded(trial_, "in", values);
    const int stride = round_up(tokens_, kRowAlignment);
    const GuardedBytes output(trial_, "out", sizeof(Bf16) * count * stride);
    const RowsView in{input.data<Bf16>(), count, width_, width_};
    const RowsView out{output.data<Bf16>(), count, tokens_, stride};
    trial_.launch([&] { trial_.backend.ops.run(op::Linear{*matrix_, in, out}); });
    const std::vector<Bf16> full = output.read<Bf16>();

    std::vector<SampleRow> rows;
    rows.reserve(count);
    for (int row = 0; row < count; ++row) rows.push_back(describe(std::span(full).subspan(row * stride, tokens_)));
    if (count > 2) rows[1].dead = true;
    const std::vector<SampleResult> expected = sample_on_backend(trial_, rows);
    const std::vector<SampleResult> found = sample_on_backend(trial_, rows, {}, [&](const Sampling& sampling) {
      trial_.backend.ops.run(op::ScreenLogits{*matrix_, screen_ ? *screen_ : *matrix_, sampling, in, out});
      return out;
    });
    input.expect_unchanged();
    const std::vector<Bf16> screened = output.read<Bf16>();
    for (int row = 0; row < count; ++row) {
      if (found[row].drawn.token != expected[row].drawn.token) {
        trial_.breach(Gate::kReference, "{}: drew {}, and from the full product {}", rows[row].name,
                      found[row].drawn.token, expected[row].drawn.token);
      }
      if (!rows[row].dead) compare_logits(rows[row], std::span(screened).subspan(row * stride, tokens_));
    }
  }

  // Whether any token was ruled out, on a backend that has a screen.
  [[nodiscard]] bool saved_work() const { return !screen_ || lowered_ > 0; }

 private:
  void fill_weights(int token) {
    const std::span<Bf16> row = std::span(weights_).subspan(static_cast<size_t>(token) * width_, width_);
    const bool alike = kind_ == Vocabulary::kNearTies || kind_ == Vocabulary::kFlat;
    fill_with_noise(kind_ == Vocabulary::kFlat ? 0 : alike ? token % 40 : token, row);
    Dice dice(token);
    const float size = kind_ == Vocabulary::kUneven && token % 3 == 0 ? std::exp2(dice.below(91) - 70.0F) : 0x1p-4F;
    for (int column = 0; column < width_; ++column) {
      float weight = to_float(row[column]);
      if (kind_ == Vocabulary::kAligned) {
        const float rest = std::copysign(0.4375F, signs_[column]) * (token % 2 == 0 ? 1.0F : -1.0F);
        weight = (column == 0 ? 127 : std::round(weight) + rest) / 16;
      }
      row[column] = to_bf16(weight * size);
    }
    Bf16& chosen = row[dice.below(width_)];
    if (kind_ == Vocabulary::kNearTies) chosen.bits ^= 1 + dice.below(31);
    if (kind_ == Vocabulary::kUneven && token % 5 == 0) chosen = to_bf16(to_float(chosen) * 300);
    if (kind_ == Vocabulary::kUneven && token % 7 == 0) std::ranges::fill(row, Bf16{});
  }

  void fill_input(int row, std::span<Bf16> values) {
    fill_with_noise(dice_.next(), values);
    if (kind_ == Vocabulary::kAligned) {
      const float size = static_cast<float>(1 + dice_.below(9));
      for (int column = 0; column < width_; ++column) values[column] = to_bf16(std::copysign(size, signs_[column]));
      values[0] = {};
    } else if (row % 4 == 2) {
      values[dice_.below(width_)] = to_bf16(60.0F);
    } else if (kind_ == Vocabulary::kUneven && row > 10) {
      poison(row, values);
    }
  }

  // Biases, penalties and masks are aimed at the tokens that would else win, and at some that would not.
  SampleRow describe(std::span<const Bf16> logits) {
    const int turn = turn_++;
    SampleRow row{.name = fmt::format("draw {}", turn),
                  .logits = {logits.begin(), logits.end()},
                  .settings = kScreenedSettings[turn % kScreenedSettings.size()],
                  .position = turn};
    row.settings.seed = dice_.next();
    if (turn % 11 == 2) row.settings.seed = seed_with_key(~uint64_t{0}, turn, dice_.below(tokens_));
    std::vector<Token> ranked(tokens_);
    std::iota(ranked.begin(), ranked.end(), 0);
    const auto key = [&](Token token) { return rank_key(to_float(logits[token]), token); };
    std::ranges::partial_sort(ranked, ranked.begin() + 80, std::greater(), key);
    const float lead = to_float(logits[ranked[0]]);

    std::map<Token, Adjustment> adjustments;
    if (turn % 5 == 1 && std::isfinite(lead)) {
      for (int i = 0; i < 30; ++i) {
        const Token token = dice_.below(tokens_);
        adjustments[token] = {token, lead - to_float(logits[token]) + 1e-3F * static_cast<float>(dice_.below(9))};
        adjustments[ranked[i]] = {ranked[i], i % 2 == 0 ? -100.0F : -HUGE_VALF};
      }
    } else if (turn % 5 == 2) {
      row.settings.repetition_penalty = turn % 2 == 0 ? 1.7F : 0.6F;
      row.settings.frequency_penalty = turn % 3 == 0 ? -0.5F : 0.9F;
      row.settings.presence_penalty = 0.3F;
      for (int i = 0; i < 80; ++i) adjustments[ranked[i]] = {ranked[i], 0, i % 3, i % 2};
      row.drafts_before = {ranked[0], ranked[6], ranked[6]};
    } else if (turn % 5 == 3) {
      row.mask.assign(ceil_div(tokens_, 32), ~uint32_t{0});
      for (int i = 0; i < 80; ++i) row.mask[ranked[i] / 32] &= ~(uint32_t{1} << ranked[i] % 32);
    } else if (turn % 5 == 4) {
      row.mask.assign(ceil_div(tokens_, 32), 0);
      for (int left = turn % 4 * 3; left > 0; --left) {
        const Token token = dice_.below(tokens_);
        row.mask[token / 32] |= uint32_t{1} << token % 32;
      }
    }
    for (const auto& [token, adjustment] : adjustments) row.adjustments.push_back(adjustment);
    return row;
  }

  void compare_logits(const SampleRow& row, std::span<const Bf16> screened) {
    for (int token = 0; token < tokens_; ++token) {
      if (screened[token].bits == row.logits[token].bits) continue;
      ++lowered_;
      if (to_float(screened[token]) <= to_float(row.logits[token])) continue;
      return trial_.breach(Gate::kReference, "{}: token {} has {}, which is neither its logit {} nor under it",
                           row.name, token, to_float(screened[token]), to_float(row.logits[token]));
    }
  }

  Trial& trial_;
  Vocabulary kind_;
  int tokens_;
  int width_;
  Dice dice_{1};
  int turn_ = 0;
  int64_t lowered_ = 0;
  std::vector<float> signs_;
  std::vector<Bf16> weights_;
  MatrixPtr matrix_;
  MatrixPtr screen_;
};

}  // namespace

void add_screen_cases(Cases& cases) {
  using enum Vocabulary;
  const auto add = [&](const std::string& name, Vocabulary kind, int tokens, int width) {
    cases.add("screen/" + name, [=](Trial& trial) {
      ScreenRig rig(trial, kind, tokens, width);
      for (const int count : {1, 1, 4, 7, 13, kMostScreenedRows}) {
        if (count <= trial.settings.max_rows) rig.check(count);
      }
      if (kind == kNormal && !rig.saved_work()) trial.breach(Gate::kReference, "no token was ruled out");
    });
  };
  cases.slow = false;
  add("sliced", kNormal, 301, 584);
  cases.slow = true;
  add("normal", kNormal, 5507, 72);
  add("near ties", kNearTies, 1000, 40);
  add("flat", kFlat, 520, 8);
  add("at the bound", kAligned, 1100, 128);
  add("uneven", kUneven, 777, 64);
  add("a weight of NaN", kBroken, 300, 24);
  if (!cases.published) return;
  add("published", kNormal, 248320, 2560);
  add("published near ties", kNearTies, 32000, 2560);
  add("published, at the bound", kAligned, 32000, 2560);
  add("too wide for 16 rows", kUneven, 20000, 5120);
}

}  // namespace lockstep::contract
