#include "server/json/json_document.h"

#include <algorithm>
#include <charconv>
#include <limits>
#include <optional>

#include "base/text_file.h"
#include "server/api/api_error.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

constexpr std::string_view kEscapeLetters = "\"\\/bfnrt";
constexpr std::string_view kEscapeMeanings = "\"\\/\b\f\n\r\t";
constexpr size_t kUnitBytes = 6;  // of \uXXXX

// The UTF-16 unit of a \uXXXX at the start of `text`.
std::optional<char32_t> escaped_unit(std::string_view text) {
  if (text.size() < kUnitBytes || !text.starts_with("\\u")) return std::nullopt;
  uint32_t unit = 0;
  const char* end = text.data() + kUnitBytes;
  if (std::from_chars(text.data() + 2, end, unit, 16).ptr != end) return std::nullopt;
  return unit;
}

// Returns the bytes of the one or two units read, or 0 if more must come first.
size_t append_units(std::string_view escaped, std::string& text) {
  const std::optional<char32_t> first = escaped_unit(escaped);
  if (!first) return 0;
  if (*first >= 0xD800 && *first < 0xDC00) {
    const std::string_view rest = escaped.substr(kUnitBytes);
    if (rest.empty() || rest == "\\" || (rest.starts_with("\\u") && rest.size() < kUnitBytes)) return 0;
    if (const char32_t second = escaped_unit(rest).value_or(0); second >= 0xDC00 && second < 0xE000) {
      append_utf8(text, 0x10000 + ((*first - 0xD800) << 10) + (second - 0xDC00));
      return 2 * kUnitBytes;
    }
  }
  append_utf8(text, *first >= 0xD800 && *first < 0xE000 ? 0xFFFD : *first);
  return kUnitBytes;
}

class JsonIndexer {
 public:
  JsonIndexer(std::string_view text, std::vector<JsonDocument::Value>& values) : text_(text), values_(values) {}

  void read_document() {
    read_value(0);
    skip_space();
    if (at_ < text_.size()) expected("nothing more");
  }

 private:
  [[noreturn]] void refuse_encoding() const {
    throw ApiError(
        400, fmt::format("the request is not UTF-8: byte {} is 0x{:02x}", at_, static_cast<unsigned char>(peek())));
  }

  [[noreturn]] void expected(std::string_view what) const {
    // UTF-16 without a byte-order mark shows by its zeros.
    if (at_ < text_.size() && (peek() == '\0' || !first_character(text_.substr(at_)).valid)) refuse_encoding();
    throw ApiError(400, fmt::format("the request is not valid JSON: expected {} at byte {}", what, at_));
  }

  [[nodiscard]] char peek() const { return at_ < text_.size() ? text_[at_] : '\0'; }

  bool take(char wanted) {
    if (peek() != wanted) return false;
    ++at_;
    return true;
  }

  bool take_word(std::string_view word) {
    if (!text_.substr(at_).starts_with(word)) return false;
    at_ += word.size();
    return true;
  }

  void skip_space() {
    for (char c = peek(); c == ' ' || c == '\n' || c == '\r' || c == '\t'; c = peek()) ++at_;
  }

  void read_value(int depth) {
    skip_space();
    const size_t index = values_.size();
    values_.push_back({.begin = static_cast<uint32_t>(at_)});
    const char first = peek();
    if ((first >= '0' && first <= '9') || first == '-') {
      read_number();
    } else if (take('"')) {
      read_string();
    } else if (take('[') || take('{')) {
      read_members(first == '{', depth + 1);
    } else if (!take_word("true") && !take_word("false") && !take_word("null")) {
      expected("a value");
    }
    values_[index].end = static_cast<uint32_t>(at_);
    values_[index].next = static_cast<uint32_t>(values_.size());
  }

  void read_members(bool keyed, int depth) {
    if (depth > kMaxJsonDepth) {
      throw ApiError(400, fmt::format("the request's JSON is nested more than {} deep", kMaxJsonDepth));
    }
    const char closing = keyed ? '}' : ']';
    skip_space();
    if (take(closing)) return;
    for (bool more = true; more; more = take(',')) {
      if (keyed) {
        skip_space();
        if (peek() != '"') expected("a key");
        read_value(depth);
        skip_space();
        if (!take(':')) expected("':'");
      }
      read_value(depth);
      skip_space();
    }
    if (!take(closing)) expected(fmt::format("',' or '{}'", closing));
  }

  void read_digits() {
    const size_t first = at_;
    while (peek() >= '0' && peek() <= '9') ++at_;
    if (at_ == first) expected("a digit");
  }

  void read_number() {
    take('-');
    if (!take('0')) read_digits();
    if (take('.')) read_digits();
    if (take('e') || take('E')) {
      if (!take('+')) take('-');
      read_digits();
    }
  }

  void read_string() {
    while (!take('"')) {
      if (static_cast<unsigned char>(peek()) < 0x20) expected("a closing quote");
      if (static_cast<unsigned char>(peek()) >= 0x80) {
        const Utf8Character character = first_character(text_.substr(at_));
        if (!character.valid) refuse_encoding();
        at_ += character.size_bytes;
      } else if (peek() != '\\') {
        ++at_;
      } else if (escaped_unit(text_.substr(at_))) {
        at_ += kUnitBytes;
      } else if (at_ + 1 < text_.size() && kEscapeLetters.find(text_[at_ + 1]) != std::string_view::npos) {
        at_ += 2;
      } else {
        expected("a known escape");
      }
    }
  }

  std::string_view text_;
  std::vector<JsonDocument::Value>& values_;
  size_t at_ = 0;
};

}  // namespace

JsonDocument::JsonDocument(std::string_view text) : text_(without_byte_order_mark(text)) {
  if (text_.size() >= std::numeric_limits<uint32_t>::max()) throw ApiError(413, "the request is larger than 4 GiB");
  // Enough for a list of token ids. Pages that other texts leave untouched cost nothing.
  values_.reserve(text_.size() / 6 + 16);
  JsonIndexer(text_, values_).read_document();
}

bool is_json(std::string_view text) {
  try {
    const JsonDocument document(text);
    return true;
  } catch (const ApiError&) {
    return false;
  }
}

std::string without_half_characters(std::string_view json) {
  std::string text = valid_utf8(json);
  for (size_t at = text.find('\\'); at != std::string::npos; at = text.find('\\', at)) {
    std::string character;
    const size_t read = append_units(std::string_view(text).substr(at), character);
    if (character == "\uFFFD") text.replace(at, kUnitBytes, "\\ufffd");
    at += std::max<size_t>(read, 2);
  }
  return text;
}

size_t append_unescaped(std::string_view escaped, std::string& text) {
  size_t at = 0;
  while (true) {
    const size_t first = at;
    while (at < escaped.size() && escaped[at] != '"' && escaped[at] != '\\') ++at;
    text.append(escaped, first, at - first);
    if (at + 1 >= escaped.size() || escaped[at] == '"') return at;
    if (const size_t letter = kEscapeLetters.find(escaped[at + 1]); letter != std::string_view::npos) {
      text += kEscapeMeanings[letter];
      at += 2;
    } else if (const size_t read = append_units(escaped.substr(at), text); read > 0) {
      at += read;
    } else {
      return at;
    }
  }
}

}  // namespace lockstep
