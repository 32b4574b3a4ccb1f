#pragma once

#include <compare>
#include <string>
#include <string_view>
#include <vector>

#include "text/grammar/effort.h"

namespace lockstep::grammar {

inline constexpr char32_t kLastCharacter = 0x10FFFF;

struct CharRange {
  char32_t first;
  char32_t last;

  auto operator<=>(const CharRange&) const = default;
};

// A set of code points. It holds no surrogate.
class CharSet {
 public:
  CharSet() = default;
  explicit CharSet(std::vector<CharRange> ranges);
  CharSet(char32_t first, char32_t last) : CharSet(std::vector<CharRange>{{first, last}}) {}
  static CharSet all() { return {0, kLastCharacter}; }

  [[nodiscard]] const std::vector<CharRange>& ranges() const { return ranges_; }  // rising, and apart
  [[nodiscard]] bool empty() const { return ranges_.empty(); }
  [[nodiscard]] bool contains(char32_t character) const;

  CharSet operator|(const CharSet& other) const;
  CharSet operator&(const CharSet& other) const;
  CharSet operator~() const;
  auto operator<=>(const CharSet&) const = default;

 private:
  std::vector<CharRange> ranges_;
};

// What \p{name} matches. Throws an Error for an unknown name.
CharSet with_property(std::string_view name, Effort& effort);
CharSet in_either_case(const CharSet& characters, Effort& effort);

std::u32string code_points(std::string_view text);

}  // namespace lockstep::grammar
