#include "server/http/api_keys.h"

#include <algorithm>

#include "base/error.h"
#include "base/text_file.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

// Of the first white space in `text`, or its size.
size_t first_space(std::string_view text) {
  size_t at = 0;
  while (at < text.size()) {
    const Utf8Character character = first_character(text.substr(at));
    if (is_space(character.code)) break;
    at += character.size_bytes;
  }
  return at;
}

}  // namespace

std::string read_api_key(std::string_view text, std::string_view source) {
  const std::string_view key = trim(without_byte_order_mark(text));
  if (key.empty()) fail("{} is empty: give a key, or leave it out to serve without one", source);
  if (std::ranges::any_of(key, [](unsigned char byte) { return byte < ' ' || byte == 0x7F; })) {
    fail("{} holds a line break or another control character, which no client can send", source);
  }
  return std::string(key);
}

std::vector<std::string> read_api_key_lines(std::string_view text, std::string_view path) {
  std::vector<std::string> keys;
  for (int number = 1; !text.empty(); ++number) {
    const size_t end = std::min(text.find_first_of("\r\n"), text.size());
    const std::string_view line = trim(without_byte_order_mark(text.substr(0, end)));
    text.remove_prefix(std::min(end + (text.substr(end).starts_with("\r\n") ? 2 : 1), text.size()));
    if (line.empty() || line.starts_with('#')) continue;
    // A title or a note that was taken for a key would be an easy one to guess.
    const std::string source = fmt::format("line {} of {}", number, path);
    const size_t space = first_space(line);
    if (const std::string_view rest = trim(line.substr(space)); !rest.empty() && !rest.starts_with('#')) {
      fail("{} holds several words: write one key a line, and start a comment with #", source);
    }
    keys.push_back(read_api_key(line.substr(0, space), source));
  }
  if (keys.empty()) fail("{} holds no key", path);
  return keys;
}

}  // namespace lockstep
