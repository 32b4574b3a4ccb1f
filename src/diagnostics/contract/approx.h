// The references' arithmetic: a float64 value, and how far a backend's own result may stray from it.
//
// Worst cases add up to bounds as large as the results once two matrices follow each other, so rounding errors are
// taken to be independent and their variances are carried instead. A sum of such bounded errors passes kDeviations
// deviations with a probability under 1e-10.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

namespace lockstep::contract {

inline constexpr double kDeviations = 7;
inline constexpr double kBf16Variance = 0x1p-16 / 3;  // relative: uniform within half a unit in the last place
inline constexpr double kFp32Variance = 0x1p-46;      // relative: a deviation of one such unit, for each operation

struct Approx {
  double value = 0;
  double variance = 0;

  [[nodiscard]] double margin() const { return kDeviations * std::sqrt(variance); }
};
using Approxes = std::vector<Approx>;

// An output that the reference leaves out.
inline constexpr Approx kUnchecked{0, HUGE_VAL};

inline Approx with_error(Approx x, double relative_variance) {
  return {x.value, x.variance + relative_variance * x.value * x.value};
}

// A backend may round this value to bf16.
inline Approx rounded(Approx x) { return with_error(x, kBf16Variance); }

inline Approx operator+(Approx a, Approx b) {
  return {a.value + b.value, a.variance + b.variance + kFp32Variance * (a.value * a.value + b.value * b.value)};
}
inline Approx operator-(Approx a, Approx b) { return a + Approx{-b.value, b.variance}; }
inline Approx operator*(Approx a, Approx b) {
  const double variance = a.value * a.value * b.variance + b.value * b.value * a.variance + a.variance * b.variance;
  return with_error({a.value * b.value, variance}, kFp32Variance);
}
inline Approx operator*(Approx a, double b) { return a * Approx{b}; }

// A function that a backend computes to a few units in the last place. Its slope is taken across the whole margin,
// which covers kinks and steps.
template <typename Function>
Approx through(Approx x, const Function& function) {
  const double value = function(x.value);
  const double margin = with_error(x, kFp32Variance).margin();
  const double change =
      std::max(std::abs(function(x.value + margin) - value), std::abs(function(x.value - margin) - value));
  return with_error({value, change * change / (kDeviations * kDeviations)}, 4 * kFp32Variance);
}

Approx exp_of(Approx x);
Approx sigmoid_of(Approx x);
Approx silu_of(Approx x);
Approx inverse_of(Approx x);
Approx inverse_root_of(Approx x);

// A sum of products in fp32, in any order. Tensor cores cut their partial sums short instead of rounding them, so the
// error is also allowed to grow with the result.
class ProductSum {
 public:
  void add(Approx a, Approx b) {
    const double term = a.value * b.value;
    value_ += term;
    squares_ += term * term;
    variance_ += a.value * a.value * b.variance + b.value * b.value * a.variance;
    ++count_;
  }
  [[nodiscard]] Approx total() const {
    return {value_, variance_ + 2 * kFp32Variance * count_ * (squares_ + value_ * value_)};
  }

 private:
  double value_ = 0;
  double squares_ = 0;
  double variance_ = 0;
  int count_ = 0;
};

Approx dot_of(std::span<const Approx> left, std::span<const Approx> right);
Approxes exactly(std::span<const float> values);

// x / sqrt(mean(x^2) + epsilon) * weight, over each run of `width` values.
Approxes normed(std::span<const Approx> values, std::span<const float> weight, int width);
inline constexpr float kNormEpsilon = 1e-6F;

}  // namespace lockstep::contract
