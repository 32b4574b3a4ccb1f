#pragma once

#include <algorithm>
#include <array>
#include <compare>
#include <cstdint>
#include <string_view>
#include <utility>

#include "text/grammar/automata/char_set.h"

namespace lockstep::grammar {

// Reads characters a byte at a time, in UTF-8 and in JSON's escapes. A token may end inside one, so it also says what
// an unfinished character can still become. For an overlong form that is nothing, and no set holds a surrogate.
class CharReader {
 public:
  enum class Read : uint8_t { kDead, kPartial, kWhole };

  [[nodiscard]] bool is_idle() const { return mode_ == Mode::kIdle; }

  Read push(uint8_t byte, bool is_json) {
    if (mode_ == Mode::kIdle) return start(byte, is_json);
    if (mode_ != Mode::kUtf8) return push_escaped(byte);
    if ((byte & 0xC0) != 0x80) return Read::kDead;
    code_ = code_ << 6 | (byte & 0x3F);
    return --left_ == 0 ? Read::kWhole : Read::kPartial;
  }

  // After kWhole.
  char32_t take() { return std::exchange(*this, {}).code_; }

  // After kPartial: whether `test` holds for one of the ranges that the character may fall in.
  template <typename Test>
  [[nodiscard]] bool may_become(Test test) const {
    static constexpr std::array<char32_t, 5> kLeastBySize = {0, 0, 0x80, 0x800, 0x10000};
    const auto within = [&](char32_t first, char32_t last) { return first <= last && test(CharRange{first, last}); };
    const int bits = left_ * (mode_ == Mode::kUtf8 ? 6 : 4);
    const char32_t first = code_ << bits;
    const char32_t last = first | ((1U << bits) - 1);
    if (mode_ == Mode::kUtf8) return within(std::max(first, kLeastBySize[size_]), std::min(last, kLastCharacter));
    const bool has_high = high_ != 0;
    if (!has_high && within(first, last)) return true;
    const char32_t from = std::max<char32_t>(first, has_high ? 0xDC00 : 0xD800);
    const char32_t to = std::min<char32_t>(last, has_high ? 0xDFFF : 0xDBFF);
    if (from > to) return false;
    return has_high ? within(paired(high_, from), paired(high_, to)) : within(paired(from, 0), paired(to, 0x3FF));
  }

  // Equal readers, and only those, have the same number.
  [[nodiscard]] uint64_t number() const {
    return uint64_t{code_} << 32 | uint64_t{high_} << 16 | static_cast<uint64_t>(mode_) << 8 | left_ << 4 | size_;
  }
  auto operator<=>(const CharReader&) const = default;

 private:
  enum class Mode : uint8_t { kIdle, kUtf8, kBeforeBackslash, kAfterBackslash, kDigits };

  static char32_t paired(char32_t high, char32_t low) { return 0x10000 + ((high & 0x3FF) << 10) + (low & 0x3FF); }

  Read start(uint8_t byte, bool is_json) {
    if (is_json && byte == '\\') {
      mode_ = Mode::kAfterBackslash;
      left_ = 4;
      return Read::kPartial;
    }
    code_ = byte;
    if (byte < 0x80) return is_json && byte < 0x20 ? Read::kDead : Read::kWhole;
    if (byte < 0xC0 || byte >= 0xF8) return Read::kDead;
    mode_ = Mode::kUtf8;
    size_ = byte < 0xE0 ? 2 : byte < 0xF0 ? 3 : 4;
    left_ = size_ - 1;
    code_ &= 0x7FU >> size_;
    return Read::kPartial;
  }

  Read push_escaped(uint8_t byte) {
    if (mode_ == Mode::kDigits) return push_digit(byte);
    if (mode_ == Mode::kBeforeBackslash ? byte == '\\' : byte == 'u') {
      mode_ = mode_ == Mode::kBeforeBackslash ? Mode::kAfterBackslash : Mode::kDigits;
      return Read::kPartial;
    }
    const size_t named = std::string_view("\"\\/bfnrt").find(static_cast<char>(byte));
    if (high_ != 0 || named == std::string_view::npos) return Read::kDead;
    code_ = U"\"\\/\b\f\n\r\t"[named];
    return Read::kWhole;
  }

  Read push_digit(uint8_t byte) {
    const size_t digit = std::string_view("0123456789abcdefABCDEF").find(static_cast<char>(byte));
    if (digit == std::string_view::npos) return Read::kDead;
    code_ = code_ << 4 | static_cast<char32_t>(digit < 16 ? digit : digit - 6);
    if (--left_ > 0) return Read::kPartial;
    if (high_ != 0) code_ = paired(high_, code_);
    if (code_ < 0xD800 || code_ > 0xDBFF) return Read::kWhole;
    high_ = static_cast<uint16_t>(std::exchange(code_, 0));
    mode_ = Mode::kBeforeBackslash;
    left_ = 4;
    return Read::kPartial;
  }

  char32_t code_ = 0;
  uint16_t high_ = 0;  // the first of a pair of surrogates
  Mode mode_ = Mode::kIdle;
  uint8_t left_ = 0;  // bytes, or digits
  uint8_t size_ = 0;  // of a character in UTF-8
};

}  // namespace lockstep::grammar
