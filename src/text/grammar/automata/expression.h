// The tree of a regular expression.
#pragma once

#include <limits>
#include <string_view>
#include <utility>
#include <vector>

#include "text/grammar/automata/char_set.h"

namespace lockstep::grammar {

inline constexpr int kUnbounded = std::numeric_limits<int>::max();

// How many of something there may be.
struct Count {
  int least = 0;
  int most = kUnbounded;

  [[nodiscard]] bool holds(size_t count) const {
    return std::cmp_greater_equal(count, least) && std::cmp_less_equal(count, most);
  }
  void narrow(const Count& other) {
    least = std::max(least, other.least);
    most = std::min(most, other.most);
  }
  bool operator==(const Count&) const = default;
};

struct Expression {
  enum class Kind {
    kSequence,
    kChoice,
    kCharacter,
    kRepeat,
    kAhead,  // what follows starts with the part
    kNotAhead,
    kBehind,  // the character before is one of `characters`
    kNotBehind,
  };

  Kind kind = Kind::kSequence;
  std::vector<Expression> parts;
  CharSet characters;
  Count repeats;

  static Expression one_of(CharSet set) { return {Kind::kCharacter, {}, std::move(set)}; }
  static Expression around(Kind outer, Expression part, Count count = {}) {
    Expression whole{outer, {}, {}, count};
    whole.parts.push_back(std::move(part));
    return whole;
  }
  static Expression any_text() { return around(Kind::kRepeat, one_of(CharSet::all())); }
  static Expression literal(std::string_view text) {
    Expression sequence;
    for (const char32_t character : code_points(text)) sequence.parts.push_back(one_of({character, character}));
    return sequence;
  }
};

}  // namespace lockstep::grammar
