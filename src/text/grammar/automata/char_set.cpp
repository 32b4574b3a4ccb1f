#include "text/grammar/automata/char_set.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <utf8proc.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <memory>
#include <mutex>

#include "text/utf8.h"

namespace lockstep::grammar {
namespace {

constexpr CharRange kSurrogates{0xD800, 0xDFFF};

// PCRE2 has the tables but does not show them, so it is run over every character.
CharSet scan_for_property(const std::string& name) {
  const std::string pattern = fmt::format("\\p{{{}}}++", name);
  int error = 0;
  PCRE2_SIZE offset = 0;
  const std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)> code(
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(), PCRE2_UTF, &error, &offset, nullptr),
      pcre2_code_free);
  if (!code) fail("the property {} is not known", name);
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(pcre2_match_data_create(1, nullptr),
                                                                                  pcre2_match_data_free);
  std::string text;
  for (char32_t character = 0; character <= kLastCharacter; ++character) {
    if (character < kSurrogates.first || character > kSurrogates.last) append_utf8(text, character);
  }
  const std::string_view subject = text;
  const PCRE2_SIZE* found = pcre2_get_ovector_pointer(match.get());
  std::vector<CharRange> ranges;
  for (size_t at = 0; pcre2_match(code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), at,
                                  PCRE2_NO_UTF_CHECK, match.get(), nullptr) > 0;) {
    at = found[1];
    ranges.push_back({first_character(subject.substr(found[0])).code,
                      at < text.size() ? first_character(subject.substr(at)).code - 1 : kLastCharacter});
  }
  return CharSet(std::move(ranges));
}

std::string short_property_name(std::string_view name) {
  static const std::map<std::string, std::string> kShort = {
      {"letter", "l"}, {"uppercaseletter", "lu"}, {"lowercaseletter", "ll"}, {"mark", "m"},
      {"number", "n"}, {"decimalnumber", "nd"},   {"digit", "nd"},           {"punctuation", "p"},
      {"symbol", "s"}, {"currencysymbol", "sc"},  {"separator", "z"},        {"spaceseparator", "zs"},
      {"other", "c"},  {"control", "cc"}};
  std::string plain;
  for (const unsigned char byte : name) {
    if (byte != '_' && byte != '-' && byte != ' ') plain += static_cast<char>(std::tolower(byte));
  }
  if (plain.starts_with("gc=") || plain.starts_with("generalcategory=")) plain.erase(0, plain.find('=') + 1);
  const auto found = kShort.find(plain);
  return found == kShort.end() ? plain : found->second;
}

}  // namespace

CharSet::CharSet(std::vector<CharRange> ranges) {
  std::ranges::sort(ranges);
  const auto add = [&](char32_t first, char32_t last) {
    if (first > last) return;
    if (ranges_.empty() || first > ranges_.back().last + 1) ranges_.push_back({first, last});
    ranges_.back().last = std::max(ranges_.back().last, last);
  };
  for (const CharRange& range : ranges) add(range.first, std::min<char32_t>(range.last, kSurrogates.first - 1));
  for (const CharRange& range : ranges) add(std::max<char32_t>(range.first, kSurrogates.last + 1), range.last);
}

bool CharSet::contains(char32_t character) const {
  const auto found = std::ranges::lower_bound(ranges_, character, {}, &CharRange::last);
  return found != ranges_.end() && found->first <= character;
}

CharSet CharSet::operator|(const CharSet& other) const {
  std::vector<CharRange> ranges = ranges_;
  ranges.insert(ranges.end(), other.ranges_.begin(), other.ranges_.end());
  return CharSet(std::move(ranges));
}

CharSet CharSet::operator&(const CharSet& other) const {
  CharSet both;
  for (auto a = ranges_.begin(), b = other.ranges_.begin(); a != ranges_.end() && b != other.ranges_.end();) {
    const CharRange shared{std::max(a->first, b->first), std::min(a->last, b->last)};
    if (shared.first <= shared.last) both.ranges_.push_back(shared);
    ++(a->last < b->last ? a : b);
  }
  return both;
}

CharSet CharSet::operator~() const {
  std::vector<CharRange> gaps;
  char32_t next = 0;
  for (const CharRange& range : ranges_) {
    if (range.first > next) gaps.push_back({next, std::min<char32_t>(range.first - 1, kLastCharacter)});
    next = range.last + 1;
  }
  gaps.push_back({next, kLastCharacter});
  return CharSet(std::move(gaps));
}

CharSet with_property(std::string_view name, Effort& effort) {
  constexpr size_t kScanSteps = 4'000'000;
  static std::mutex mutex;
  static std::map<std::string, CharSet> known;
  const std::string key = short_property_name(name);
  effort.spend_once(key, kScanSteps);
  const std::scoped_lock lock(mutex);
  if (!known.contains(key)) known.emplace(key, scan_for_property(key));
  return known.at(key);
}

CharSet in_either_case(const CharSet& characters, Effort& effort) {
  constexpr int kLastCased = 0x1E943;
  static const auto pairs = [] {
    std::vector<std::pair<char32_t, char32_t>> all;
    for (int upper = 0; upper <= kLastCased; ++upper) {
      const int lower = utf8proc_tolower(upper);
      if (lower != upper && utf8proc_toupper(lower) == upper) all.emplace_back(upper, lower);
    }
    return all;
  }();
  effort.spend(2 * pairs.size());
  std::vector<CharRange> ranges = characters.ranges();
  for (const auto& [upper, lower] : pairs) {
    if (characters.contains(upper)) ranges.push_back({lower, lower});
    if (characters.contains(lower)) ranges.push_back({upper, upper});
  }
  return CharSet(std::move(ranges));
}

std::u32string code_points(std::string_view text) {
  std::u32string codes;
  for_each_character(text, [&](std::string_view character) { codes += first_character(character).code; });
  return codes;
}

}  // namespace lockstep::grammar
