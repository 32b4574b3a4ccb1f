// The digits so far stand for an interval at each power of ten that the rest of the text can give them. A text lives
// if one of those intervals holds a value of the rule.
#include "text/grammar/schema/number_rule.h"

#include <algorithm>
#include <string>
#include <utility>

namespace lockstep::grammar {
namespace {

constexpr size_t kLongNumber = 64;   // past it, digits are added only to what cannot end yet
constexpr size_t kExactDigits = 15;  // which a double keeps
constexpr size_t kExponentDigits = 3;
constexpr int kSmallestOrder = -324;

struct NumberText {
  bool negative = false;
  std::string_view whole;
  std::optional<std::string_view> fraction;
  std::optional<std::string_view> exponent;
  char exponent_sign = 0;

  [[nodiscard]] bool is_finished() const { return !(exponent ? *exponent : fraction ? *fraction : whole).empty(); }
};

// Empty unless `text` is the start of a JSON number.
std::optional<NumberText> split_number(std::string_view text) {
  const auto take = [&](std::string_view bytes) -> char {
    if (text.empty() || bytes.find(text[0]) == std::string_view::npos) return 0;
    return std::exchange(text, text.substr(1))[0];
  };
  const auto digits = [&] {
    const auto end = std::ranges::find_if(text, [](char byte) { return byte < '0' || byte > '9'; }) - text.begin();
    return std::exchange(text, text.substr(end)).substr(0, end);
  };
  NumberText number;
  number.negative = take("-") != 0;
  number.whole = digits();
  if (number.whole.size() > 1 && number.whole[0] == '0') return std::nullopt;
  if (number.is_finished() && take(".") != 0) number.fraction = digits();
  if (number.is_finished() && take("eE") != 0) {
    number.exponent_sign = take("+-");
    number.exponent = digits();
    if (number.exponent->size() > kExponentDigits) return std::nullopt;
  }
  return text.empty() ? std::optional(number) : std::nullopt;
}

// The values of a rule that have one sign, by their size.
class Magnitudes {
 public:
  Magnitudes(const NumberRule& rule, bool negative, const NumberRule::Taken& taken)
      : rule_(rule),
        negative_(negative),
        taken_(taken),
        least_(std::max(negative ? -rule.most : rule.least, Decimal())),
        most_(negative ? -rule.least : rule.most) {}

  // A minus sign is not allowed for the sake of zero alone.
  [[nodiscard]] bool exist() const {
    return first_from(negative_ ? Decimal("1", kSmallestOrder) : Decimal(), {}).has_value();
  }

  [[nodiscard]] bool holds(const Decimal& size) const {
    if (size < least_ || size > most_ || (rule_.step && !size.is_multiple_of(*rule_.step))) return false;
    if (is_other_multiple(size) || is_excluded(size)) return false;
    return rule_.is_integer || size.digits() <= kExactDigits || !is_forbidden_as_double(size);
  }

  // In a range that has no step, the start of a stretch of values.
  [[nodiscard]] std::optional<Decimal> first_from(const Decimal& from, const std::optional<Decimal>& end) const {
    const auto within = [&](const Decimal& size) { return size <= most_ && (!end || size < *end); };
    Decimal size = std::max(from, least_);
    if (!within(size)) return std::nullopt;
    if (!rule_.step) return size < most_ || holds(size) ? std::optional(size) : std::nullopt;
    size = size.rounded_up(*rule_.step, false);
    for (int misses = 0; misses < kMostMisses && within(size); size = size.rounded_up(*rule_.step, true)) {
      const bool missed = is_other_multiple(size);
      if (!missed && !is_excluded(size)) return size;
      misses = missed ? misses + 1 : 0;
    }
    return std::nullopt;
  }

  [[nodiscard]] bool start_with(const NumberText& number) const {
    if (number.whole.empty()) return exist();
    const std::string_view fraction = number.fraction.value_or("");
    const int unit = -static_cast<int>(fraction.size());
    const Decimal low(std::string(number.whole).append(fraction), unit);
    if (number.exponent) return some_exponent_fits(low, number);
    const Decimal high = low.rounded_up(Decimal("1", unit), true);
    const auto fits = [&](int power) { return first_from(low.scaled(power), high.scaled(power)).has_value(); };
    if (fits(0)) return true;
    if (number.whole == "0") return false;
    for (int power = 1; !number.fraction && low.order() + power <= most_.order(); ++power) {
      if (fits(power)) return true;
    }
    if (rule_.is_integer || number.whole.size() > 1) return false;
    // Nobody writes 12 as 1.2e1, and a model that meant 1.2 must not be led there.
    const int lowest = !least_.is_zero() ? least_.order() : rule_.step ? rule_.step->order() : kSmallestOrder;
    for (int power = most_.order(); power >= std::max(lowest, kSmallestOrder); --power) {
      if ((power > 2 || power < -1) && fits(power)) return true;
    }
    return false;
  }

 private:
  static constexpr int kMostMisses = 64;  // multiples of another step, in a row

  [[nodiscard]] bool is_other_multiple(const Decimal& size) const {
    return std::ranges::any_of(rule_.other_steps, [&](const Decimal& step) { return size.is_multiple_of(step); });
  }

  // Most readers round a long number, and would find 1.00000000000000000001 whole.
  [[nodiscard]] bool is_forbidden_as_double(const Decimal& size) const {
    const Decimal rounded = size.as_double();
    return is_other_multiple(rounded) || is_excluded(rounded);
  }

  [[nodiscard]] bool is_excluded(const Decimal& size) const {
    const Decimal value = negative_ ? -size : size;
    return rule_.excluded.contains(value) || (taken_ && taken_(value));
  }

  [[nodiscard]] bool some_exponent_fits(const Decimal& digits, const NumberText& number) const {
    const bool may_rise = number.exponent_sign != '-';
    const bool may_fall = number.exponent_sign == '-' || (number.exponent_sign == 0 && number.exponent->empty());
    int first = number.exponent->empty() ? 0 : std::stoi(std::string(*number.exponent));
    int end = first + 1;
    for (size_t size = number.exponent->size(); size <= kExponentDigits; ++size, first *= 10, end *= 10) {
      for (int power = first; power < end; ++power) {
        if ((may_rise && holds(digits.scaled(power))) || (may_fall && holds(digits.scaled(-power)))) return true;
      }
    }
    return false;
  }

  const NumberRule& rule_;
  bool negative_;
  const NumberRule::Taken& taken_;
  Decimal least_;
  Decimal most_;
};

}  // namespace

NumberRule::Progress NumberRule::read(std::string_view text, const Taken& taken) const {
  const std::optional<NumberText> number = split_number(text);
  if (!number || (is_integer && (number->fraction || number->exponent))) return Progress::kDead;
  if (is_plain && !taken && !number->exponent && text.size() <= kLongNumber) {
    return number->is_finished() ? Progress::kWhole : Progress::kUnfinished;
  }
  const Magnitudes sizes(*this, number->negative, taken);
  const auto is_whole = [&](std::string_view start) {
    return split_number(start)->is_finished() && sizes.holds(Decimal::of(start.substr(number->negative ? 1 : 0)));
  };
  if (text.size() > kLongNumber && !number->exponent && text.back() != '.') {
    const std::string before = std::string(text.substr(0, text.size() - 1));
    if (is_whole(before) || read(before + 'e', taken) != Progress::kDead) return Progress::kDead;
  }
  if (is_whole(text)) return Progress::kWhole;
  // Further digits would round away.
  const bool is_spent = number->fraction && !number->exponent && number->is_finished() &&
                        number->whole.size() + number->fraction->size() > kExactDigits + 1 && number->whole != "0";
  if (is_spent && (!other_steps.empty() || !excluded.empty()) && !step) {
    return read(std::string(text) + 'e', taken) == Progress::kDead ? Progress::kDead : Progress::kUnfinished;
  }
  const bool lives = sizes.start_with(*number) || (text.empty() && Magnitudes(*this, true, taken).exist());
  return lives ? Progress::kUnfinished : Progress::kDead;
}

bool NumberRule::is_slow() const {
  constexpr int kUsualOrder = 20;
  constexpr size_t kFewExcluded = 16;
  const bool is_far_out =
      (least > Decimal() && least.order() > kUsualOrder) || (most < Decimal() && most.order() > kUsualOrder);
  return !other_steps.empty() || excluded.size() > kFewExcluded ||
         (step && (is_far_out || step->order() < -kUsualOrder));
}

int NumberRule::count(int enough) const {
  const Taken none;
  int found = 0;
  for (const bool negative : {false, true}) {
    const Magnitudes sizes(*this, negative, none);
    auto size = sizes.first_from(negative ? Decimal("1", kSmallestOrder) : Decimal(), {});
    if (size && !step) return least == most ? 1 : enough;
    for (; size && found < enough; ++found) size = sizes.first_from(size->rounded_up(*step, true), {});
  }
  return found;
}

}  // namespace lockstep::grammar
