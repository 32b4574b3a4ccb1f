#include "text/grammar/schema/decimal.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <numeric>

namespace lockstep::grammar {
namespace {

constexpr int kLargestExponent = 9999;

uint64_t remainder_of(std::string_view digits, uint64_t divisor) {
  uint64_t rest = 0;
  for (const char digit : digits) rest = (rest * 10 + (digit - '0')) % divisor;
  return rest;
}

void add_to_digits(std::string& digits, uint64_t amount) {
  for (size_t at = digits.size(); amount > 0 && at > 0; amount /= 10) {
    amount += digits[--at] - '0';
    digits[at] = static_cast<char>('0' + amount % 10);
  }
  if (amount > 0) digits.insert(0, std::to_string(amount));
}

}  // namespace

Decimal::Decimal(std::string_view digits, int exponent, bool negative) {
  const size_t first = digits.find_first_not_of('0');
  if (first == std::string_view::npos) return;
  const size_t end = digits.find_last_not_of('0') + 1;
  digits_ = digits.substr(first, end - first);
  exponent_ = exponent + static_cast<int>(digits.size() - end);
  negative_ = negative;
}

Decimal Decimal::of(std::string_view json_number) {
  const size_t end = std::min(json_number.find_first_of("eE"), json_number.size());
  std::string digits;
  int exponent = 0;
  for (const char byte : json_number.substr(end)) {
    if (byte >= '0' && byte <= '9') exponent = std::min(exponent * 10 + (byte - '0'), kLargestExponent);
  }
  if (json_number.find('-', end) != std::string_view::npos) exponent = -exponent;
  for (size_t at = 0; at < end; ++at) {
    if (json_number[at] == '.') exponent -= static_cast<int>(end - at - 1);
    if (json_number[at] >= '0') digits += json_number[at];
  }
  return {digits, exponent, json_number.starts_with('-')};
}

std::string Decimal::text() const {
  return is_zero() ? "0" : fmt::format("{}{}e{}", negative_ ? "-" : "", digits_, exponent_);
}

std::string Decimal::whole_text() const {
  return is_zero() ? "0" : (negative_ ? "-" : "") + digits_ + std::string(exponent_, '0');
}

Decimal Decimal::as_double() const { return of(fmt::format("{}", std::strtod(text().c_str(), nullptr))); }

Decimal Decimal::neighbour(bool up) const {
  constexpr double kLargest = std::numeric_limits<double>::max();
  return of(fmt::format("{}", std::nextafter(std::strtod(text().c_str(), nullptr), up ? kLargest : -kLargest)));
}

bool Decimal::is_multiple_of(const Decimal& step) const {
  if (is_zero()) return true;
  if (exponent_ < step.exponent_) return false;
  // A step's digits have fewer than 64 twos or fives, so further zeros change nothing.
  const std::string zeros(std::min(exponent_ - step.exponent_, 64), '0');
  return remainder_of(digits_ + zeros, std::stoull(step.digits_)) == 0;
}

Decimal Decimal::rounded_up(const Decimal& step, bool strictly) const {
  std::string units = digits_;
  const int shift = is_zero() ? 0 : exponent_ - step.exponent_;
  units.resize(std::max<ptrdiff_t>(std::ssize(units) + shift, 0), '0');
  if (strictly || shift < 0) add_to_digits(units, 1);
  const uint64_t divisor = std::stoull(step.digits_);
  add_to_digits(units, (divisor - remainder_of(units, divisor)) % divisor);
  return {units, step.exponent_};
}

std::optional<Decimal> Decimal::common_step(const Decimal& other) const {
  if (is_multiple_of(other)) return *this;
  if (other.is_multiple_of(*this)) return other;
  const int unit = std::min(exponent_, other.exponent_);
  if (order() + other.order() - 2 * unit + 2 > static_cast<int>(kMostStepDigits)) return std::nullopt;
  const uint64_t common =
      std::lcm(std::stoull(scaled(-unit).whole_text()), std::stoull(other.scaled(-unit).whole_text()));
  return Decimal(std::to_string(common), unit);
}

std::strong_ordering Decimal::operator<=>(const Decimal& other) const {
  const auto sign = [](const Decimal& number) { return number.is_zero() ? 0 : number.negative_ ? -1 : 1; };
  if (sign(*this) != sign(other)) return sign(*this) <=> sign(other);
  const std::strong_ordering size = order() != other.order() ? order() <=> other.order() : digits_ <=> other.digits_;
  return negative_ ? 0 <=> size : size;
}

}  // namespace lockstep::grammar
