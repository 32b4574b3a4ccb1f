#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace lockstep {

struct Utf8Character {
  char32_t code = 0xFFFD;
  size_t size_bytes = 1;  // if not valid: the longest start of a character, or one byte
  bool valid = false;
  bool cut_off = false;  // more bytes could still make it valid
};

// The character at the start of `text`, which is not empty.
Utf8Character first_character(std::string_view text);
void append_utf8(std::string& text, char32_t code);

template <typename Take>
void for_each_character(std::string_view text, Take take) {
  while (!text.empty()) {
    const size_t size = first_character(text).size_bytes;
    take(text.substr(0, size));
    text.remove_prefix(size);
  }
}

// `bytes` with U+FFFD for each stretch that is not UTF-8, as Python and Rust replace them.
std::string valid_utf8(std::string_view bytes);

// Python's str.isspace.
bool is_space(char32_t code);
std::string_view trim_start(std::string_view text);
std::string_view trim_end(std::string_view text);
inline std::string_view trim(std::string_view text) { return trim_start(trim_end(text)); }

// valid_utf8 over bytes that come in pieces: it holds back a character until it is whole.
class Utf8Stream {
 public:
  std::string push(std::string_view bytes);
  std::string finish();

 private:
  std::string held_;
};

}  // namespace lockstep
