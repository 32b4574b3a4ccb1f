#include "text/json_text.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/text_file.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

bool is_json(std::string_view text) {
  // The library takes a NUL for the end of the input, and skips a byte-order mark.
  return text.find('\0') == std::string_view::npos && without_byte_order_mark(text).size() == text.size() &&
         nlohmann::json::accept(text);
}

// Moves the string at the start of `text`, in either kind of quotes, to `json`.
void move_string_literal(std::string_view& text, std::string& json) {
  const char quote = text[0];
  json += '"';
  size_t at = 1;
  for (; at < text.size() && text[at] != quote; ++at) {
    const char next = at + 1 < text.size() ? text[at + 1] : ' ';
    if (text[at] == '\\' && next == '\'') {
      json += text[++at];
    } else if (text[at] == '\\' && std::string_view("\"\\/bfnrtu").find(next) != std::string_view::npos) {
      json += text.substr(at++, 2);
    } else {
      json += json_escaped(text.substr(at, 1));
    }
  }
  if (at < text.size()) json += '"';
  text.remove_prefix(std::min(at + 1, text.size()));
}

bool move_word(std::string_view& text, std::string_view word, std::string_view replacement, std::string& json) {
  if (!text.starts_with(word)) return false;
  text.remove_prefix(word.size());
  json += replacement;
  return true;
}

}  // namespace

std::string json_escaped(std::string_view text) {
  constexpr std::string_view kNamed = "\"\\\b\f\n\r\t";
  constexpr std::string_view kNames = "\"\\bfnrt";
  std::string escaped;
  escaped.reserve(text.size());
  for (const char byte : text) {
    if (static_cast<unsigned char>(byte) >= 0x20 && byte != '"' && byte != '\\') {
      escaped += byte;
    } else if (const size_t named = kNamed.find(byte); named != std::string_view::npos) {
      escaped += {'\\', kNames[named]};
    } else {
      escaped += fmt::format("\\u{:04x}", static_cast<int>(byte));
    }
  }
  return escaped;
}

std::optional<std::string> as_json(std::string_view text) {
  if (is_json(text)) return std::string(text);
  std::string json;
  while (!text.empty()) {
    if (text[0] == '"' || text[0] == '\'') {
      move_string_literal(text, json);
    } else if (!move_word(text, "True", "true", json) && !move_word(text, "False", "false", json) &&
               !move_word(text, "None", "null", json)) {
      if ((text[0] == ']' || text[0] == '}') && trim_end(json).ends_with(',')) json.resize(trim_end(json).size() - 1);
      json += text[0];
      text.remove_prefix(1);
    }
  }
  return is_json(json) ? std::optional(json) : std::nullopt;
}

std::optional<std::string> completed_json(std::string_view text) {
  JsonNesting nesting;
  size_t whole_end = 0;  // after the last member that is surely whole
  for (size_t at = 0; at < text.size(); ++at) {
    nesting.push(text[at]);
    if (nesting.in_string()) continue;
    if (text[at] == ',') whole_end = at;
    if (text[at] == '{' || text[at] == '[') whole_end = at + 1;
  }
  if (nesting.at_top()) return std::nullopt;  // it is broken, but not by a cut
  for (const size_t end : {text.size() - (nesting.after_backslash() ? 1 : 0), whole_end}) {
    JsonNesting open;
    for (const char byte : text.substr(0, end)) open.push(byte);
    if (auto json = as_json(std::string(text.substr(0, end)) + open.closing())) return json;
  }
  return std::nullopt;
}

void JsonNesting::push(char byte) {
  if (after_backslash_) {
    after_backslash_ = false;
  } else if (in_string()) {
    after_backslash_ = byte == '\\';
    if (byte == quote_) quote_ = 0;
  } else if (byte == '"' || byte == '\'') {
    quote_ = byte;
  } else if (byte == '{' || byte == '[') {
    closers_ += byte == '{' ? '}' : ']';
  } else if ((byte == '}' || byte == ']') && !closers_.empty()) {
    closers_.pop_back();
  }
}

std::string JsonNesting::closing() const {
  return std::string(in_string() ? 1 : 0, quote_).append(closers_.rbegin(), closers_.rend());
}

}  // namespace lockstep
