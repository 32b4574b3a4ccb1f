#include "text/utf8.h"

namespace lockstep {
namespace {

constexpr std::string_view kReplacementCharacter = "\xEF\xBF\xBD";

// Appends what is whole or beyond repair, and returns the cut-off character that is left.
std::string_view append_valid(std::string& text, std::string_view bytes) {
  while (!bytes.empty()) {
    const Utf8Character character = first_character(bytes);
    if (character.cut_off) break;
    text += character.valid ? bytes.substr(0, character.size_bytes) : kReplacementCharacter;
    bytes.remove_prefix(character.size_bytes);
  }
  return bytes;
}

}  // namespace

Utf8Character first_character(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return {.code = lead, .valid = true};
  if (lead < 0xC2 || lead > 0xF4) return {};
  const size_t size = lead < 0xE0 ? 2 : (lead < 0xF0 ? 3 : 4);
  // The second byte's range rules out overlong forms, surrogates and codes past U+10FFFF.
  unsigned low = lead == 0xE0 ? 0xA0 : (lead == 0xF0 ? 0x90 : 0x80);
  unsigned high = lead == 0xED ? 0x9F : (lead == 0xF4 ? 0x8F : 0xBF);
  char32_t code = lead & (0x7FU >> size);
  for (size_t i = 1; i < size; ++i) {
    if (i == text.size()) return {.size_bytes = i, .cut_off = true};
    const auto next = static_cast<unsigned char>(text[i]);
    if (next < low || next > high) return {.size_bytes = i};
    code = (code << 6) | (next & 0x3FU);
    low = 0x80;
    high = 0xBF;
  }
  return {.code = code, .size_bytes = size, .valid = true};
}

void append_utf8(std::string& text, char32_t code) {
  if (code < 0x80) {
    text += static_cast<char>(code);
    return;
  }
  const int followers = code < 0x800 ? 1 : (code < 0x10000 ? 2 : 3);
  text += static_cast<char>((0xFF80U >> followers) | (code >> (6 * followers)));
  for (int i = followers - 1; i >= 0; --i) text += static_cast<char>(0x80U | ((code >> (6 * i)) & 0x3FU));
}

std::string valid_utf8(std::string_view bytes) {
  std::string text;
  text.reserve(bytes.size());
  if (!append_valid(text, bytes).empty()) text += kReplacementCharacter;
  return text;
}

bool is_space(char32_t code) {
  if (code < 0x80) return (code >= 0x09 && code <= 0x0D) || (code >= 0x1C && code <= 0x20);
  return code == 0x85 || code == 0xA0 || code == 0x1680 || (code >= 0x2000 && code <= 0x200A) || code == 0x2028 ||
         code == 0x2029 || code == 0x202F || code == 0x205F || code == 0x3000;
}

std::string_view trim_start(std::string_view text) {
  while (!text.empty()) {
    const Utf8Character character = first_character(text);
    if (!is_space(character.code)) break;
    text.remove_prefix(character.size_bytes);
  }
  return text;
}

std::string_view trim_end(std::string_view text) {
  while (!text.empty()) {
    size_t start = text.size() - 1;
    while (start > 0 && (static_cast<unsigned char>(text[start]) & 0xC0U) == 0x80) --start;
    const Utf8Character character = first_character(text.substr(start));
    if (!is_space(character.code) || start + character.size_bytes != text.size()) break;
    text.remove_suffix(character.size_bytes);
  }
  return text;
}

std::string Utf8Stream::push(std::string_view bytes) {
  held_ += bytes;
  std::string text;
  held_.erase(0, held_.size() - append_valid(text, held_).size());
  return text;
}

std::string Utf8Stream::finish() {
  std::string text = valid_utf8(held_);
  held_.clear();
  return text;
}

}  // namespace lockstep
