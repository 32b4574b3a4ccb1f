#include "server/json/json_writer.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace lockstep {
namespace {

void append_quoted(std::string& json, std::string_view text) {
  json += '"';
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    const std::string_view rest = text.substr(at);
    if (c == '"' || c == '\\') {
      json.append({'\\', c});
    } else if (c == '\n') {
      json += "\\n";
    } else if (static_cast<unsigned char>(c) < 0x20 || c == 0x7F) {
      json += fmt::format("\\u{:04x}", static_cast<int>(c));
    } else if (rest.starts_with("\xC2\x85")) {  // Some readers of event streams end a line at these three.
      json += "\\u0085";
      at += 1;
    } else if (rest.starts_with("\u2028") || rest.starts_with("\u2029")) {
      json += rest.starts_with("\u2028") ? "\\u2028" : "\\u2029";
      at += 2;
    } else {
      json += c;
    }
  }
  json += '"';
}

// With a point or an exponent, so that typed clients read a float.
template <typename Real>
std::string real_spelling(Real value) {
  if (!std::isfinite(value)) return "null";
  const std::string digits = fmt::format("{}", value);
  return digits.find_first_of(".e") == std::string::npos ? digits + ".0" : digits;
}

}  // namespace

Json::Json(std::string_view text) {
  text_.clear();
  append_quoted(text_, text);
}

Json::Json(float value) : text_(real_spelling(value)) {}
Json::Json(double value) : text_(real_spelling(value)) {}

Json Json::verbatim(std::string json) {
  // Outside strings, where alone they can stand, line breaks are only space. An event or a record is one line.
  std::ranges::replace_if(
      json, [](char c) { return c == '\n' || c == '\r'; }, ' ');
  Json value;
  value.text_ = std::move(json);
  return value;
}

Json Json::object(Members members) {
  Json value = verbatim("{}");
  for (const auto& [key, member] : members) value.set(key, member);
  return value;
}

Json Json::list(std::initializer_list<Json> items) {
  Json value = verbatim("[]");
  for (const Json& item : items) value.push(item);
  return value;
}

Json Json::list_of(std::span<const int32_t> numbers) {
  Json value = list();
  for (const int32_t number : numbers) value.push(number);
  return value;
}

void Json::reopen() {
  text_.pop_back();
  if (text_.size() > 1) text_ += ',';
}

Json& Json::set(std::string_view key, const Json& value) {
  reopen();
  append_quoted(text_, key);
  text_.append(":").append(value.text_).append("}");
  return *this;
}

Json& Json::push(const Json& item) {
  reopen();
  text_.append(item.text_).append("]");
  return *this;
}

Json typed_json(std::string_view type, Json::Members members) {
  Json value = Json::object({{"type", type}});
  for (const auto& [key, member] : members) value.set(key, member);
  return value;
}

}  // namespace lockstep
