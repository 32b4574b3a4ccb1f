// What the readers of patterns and of GBNF share.
#pragma once

#include <algorithm>
#include <charconv>
#include <optional>
#include <string_view>

#include "base/error.h"
#include "text/grammar/automata/expression.h"
#include "text/utf8.h"

namespace lockstep::grammar {

inline constexpr int kDeepestGroup = 100;

struct Cursor {
  std::string_view rest;

  bool take(std::string_view text) {
    if (!rest.starts_with(text)) return false;
    rest.remove_prefix(text.size());
    return true;
  }

  void expect(std::string_view text) {
    if (!take(text)) fail("expected {}, found {}", text, rest.empty() ? "the end" : valid_utf8(rest.substr(0, 20)));
  }

  char32_t character() {
    if (rest.empty()) fail("it ends too soon");
    const Utf8Character first = first_character(rest);
    if (!first.valid) fail("expected UTF-8");
    rest.remove_prefix(first.size_bytes);
    return first.code;
  }

  std::string_view up_to(std::string_view end) {
    const std::string_view text = rest.substr(0, rest.find(end));
    rest.remove_prefix(text.size());
    expect(end);
    return text;
  }

  char32_t hexadecimal(size_t digits) {
    const std::string_view text = rest.substr(0, digits);
    uint32_t code = 0;
    const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), code, 16);
    if (error != std::errc() || stop != text.data() + digits || code > kLastCharacter) {
      fail("expected a character in hexadecimal, found {}", valid_utf8(text.substr(0, 20)));
    }
    rest.remove_prefix(digits);
    return code;
  }

  // One of * + ? {n} {n,} {,m} {n,m}.
  std::optional<Count> repeats() {
    if (take("*")) return Count{};
    if (take("+")) return Count{1};
    if (take("?")) return Count{0, 1};
    Cursor ahead = *this;
    if (!ahead.take("{")) return std::nullopt;
    const std::optional<int> least = ahead.number();
    const std::optional<int> most = ahead.take(",") ? ahead.number() : least;
    if (!ahead.take("}") || (!least && !most)) return std::nullopt;
    const Count count{least.value_or(0), most.value_or(kUnbounded)};
    if (count.least > count.most) fail("the count {{{},{}}} runs backwards", count.least, count.most);
    *this = ahead;
    return count;
  }

  std::optional<int> number() {
    const size_t digits = std::min(rest.find_first_not_of("0123456789"), rest.size());
    if (digits == 0) return std::nullopt;
    int value = kUnbounded - 1;
    std::from_chars(rest.data(), rest.data() + rest.size(), value);
    rest.remove_prefix(digits);
    return value;
  }
};

}  // namespace lockstep::grammar
