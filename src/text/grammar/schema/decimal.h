#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace lockstep::grammar {

// A number exactly as JSON writes it, so that 0.3 is a multiple of 0.1.
class Decimal {
 public:
  static constexpr size_t kMostStepDigits = 18;

  Decimal() = default;
  // `digits` times ten to the `exponent`.
  Decimal(std::string_view digits, int exponent, bool negative = false);
  static Decimal of(std::string_view json_number);

  [[nodiscard]] bool is_zero() const { return digits_.empty(); }
  [[nodiscard]] bool is_negative() const { return negative_; }
  [[nodiscard]] bool is_whole() const { return exponent_ >= 0; }
  [[nodiscard]] size_t digits() const { return digits_.size(); }
  // The power of ten of the first digit.
  [[nodiscard]] int order() const { return exponent_ + static_cast<int>(digits_.size()) - 1; }
  // Equal numbers have one text.
  [[nodiscard]] std::string text() const;
  [[nodiscard]] std::string whole_text() const;

  [[nodiscard]] Decimal scaled(int power) const { return {digits_, exponent_ + power, negative_}; }
  Decimal operator-() const { return {digits_, exponent_, !negative_}; }
  // The nearest double, in its shortest spelling.
  [[nodiscard]] Decimal as_double() const;
  // The next double up or down, in its shortest spelling.
  [[nodiscard]] Decimal neighbour(bool up) const;

  // A step is above zero, and has at most kMostStepDigits.
  [[nodiscard]] bool is_multiple_of(const Decimal& step) const;
  // The least multiple that is at least this, or above this, which is not negative.
  [[nodiscard]] Decimal rounded_up(const Decimal& step, bool strictly) const;
  // Empty if the least common multiple is no step.
  [[nodiscard]] std::optional<Decimal> common_step(const Decimal& other) const;

  bool operator==(const Decimal&) const = default;
  std::strong_ordering operator<=>(const Decimal& other) const;

 private:
  std::string digits_;  // with no zero at either end
  int exponent_ = 0;
  bool negative_ = false;
};

}  // namespace lockstep::grammar
