// Which numbers may be written, and which texts are the start of one.
#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string_view>
#include <vector>

#include "text/grammar/schema/decimal.h"

namespace lockstep::grammar {

struct NumberRule {
  // Whether a number has been used. Empty if none has.
  using Taken = std::function<bool(const Decimal&)>;
  enum class Progress { kDead, kUnfinished, kWhole };

  // The bounds belong to the range. At first they are a double's, which every reader can hold.
  Decimal least = Decimal::of("-1.7976931348623157e308");
  Decimal most = -least;
  bool is_integer = false;  // it is written without point or exponent
  std::optional<Decimal> step;
  std::vector<Decimal> other_steps;  // it is a multiple of none of these
  std::set<Decimal> excluded;
  bool is_plain = false;  // only `is_integer` is set, and its step

  [[nodiscard]] Progress read(std::string_view text, const Taken& taken) const;
  // Whether `read` may take a good part of a millisecond, or more.
  [[nodiscard]] bool is_slow() const;
  // The number of its values, or `enough` if it has as many.
  [[nodiscard]] int count(int enough) const;
};

}  // namespace lockstep::grammar
