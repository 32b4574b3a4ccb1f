// Writes JSON straight to text, since a stream's chunks are made once and never read back.
#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace lockstep {

// The text of one value. Its constructors are implicit, so that objects read like their JSON.
class Json {
 public:
  using Members = std::initializer_list<std::pair<std::string_view, Json>>;

  Json() = default;             // null
  Json(std::string_view text);  // valid UTF-8
  Json(const std::string& text) : Json(std::string_view(text)) {}
  Json(const char* text) : Json(std::string_view(text)) {}
  Json(bool value) : text_(value ? "true" : "false") {}
  // The shortest spelling that reads back to the same bits; null if it is not finite.
  Json(float value);
  Json(double value);
  template <std::integral Integer>
  Json(Integer value) : text_(std::to_string(value)) {}

  static Json verbatim(std::string json);
  static Json text_or_null(std::string_view text) { return text.empty() ? Json() : Json(text); }
  static Json object(Members members = {});
  static Json list(std::initializer_list<Json> items = {});
  static Json list_of(std::span<const int32_t> numbers);

  // Adds to an object, or to a list.
  Json& set(std::string_view key, const Json& value);
  Json& push(const Json& item);

  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  void reopen();

  std::string text_ = "null";
};

// An object whose first member is its `type`.
Json typed_json(std::string_view type, Json::Members members = {});

}  // namespace lockstep
