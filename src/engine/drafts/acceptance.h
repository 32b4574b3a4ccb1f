#pragma once

#include <array>

namespace lockstep {

// How often guesses came true against how often they were expected to, with the old ones fading.
class HitRate {
 public:
  void add(bool hit, float expected, float memory) {
    hits_ = hits_ * (1 - 1 / memory) + (hit ? 1.0F : 0.0F);
    expected_ = expected_ * (1 - 1 / memory) + expected;
  }
  // Hits over expected hits, which starts at `prior` as if `weight` expected hits had shown that.
  [[nodiscard]] float ratio(float prior, float weight) const { return (hits_ + prior * weight) / (expected_ + weight); }

 private:
  float hits_ = 0;
  float expected_ = 0;
};

// The measured chance that a draft is kept if those before it are, by a grade of how sure its source was. A grade that
// has seldom come up borrows from the others, so a source that is always wrong is found out in a few rounds.
class Acceptance {
 public:
  static constexpr int kGrades = 8;
  using Priors = std::array<float, kGrades>;

  explicit Acceptance(const Priors& priors) : priors_(priors) {}

  [[nodiscard]] float chance(int grade) const { return priors_[grade] * grades_[grade].ratio(all_.ratio(1, 2), 4); }
  void add(int grade, bool hit, float memory) {
    grades_[grade].add(hit, priors_[grade], memory);
    all_.add(hit, priors_[grade], memory);
  }

 private:
  Priors priors_;
  std::array<HitRate, kGrades> grades_;
  HitRate all_;
};

}  // namespace lockstep
