// JSON as text, for what models write: it is streamed before it is whole, and is not always JSON.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace lockstep {

// What stands between the quotes of a JSON string, escaped as Python does with ensure_ascii=False.
std::string json_escaped(std::string_view text);
inline std::string json_quoted(std::string_view text) { return '"' + json_escaped(text) + '"'; }

// `text` itself if it is JSON; else its JSON form if it is a Python literal, such as {'a': True}, or JSON with raw
// control characters in strings or trailing commas.
std::optional<std::string> as_json(std::string_view text);

// Closes the strings, arrays and objects of JSON that was cut short, dropping a last member that cannot be closed.
std::optional<std::string> completed_json(std::string_view text);

// Follows strings and brackets, a byte at a time.
class JsonNesting {
 public:
  void push(char byte);

  [[nodiscard]] bool in_string() const { return quote_ != 0; }
  [[nodiscard]] bool after_backslash() const { return after_backslash_; }
  [[nodiscard]] bool at_top() const { return !in_string() && closers_.empty(); }
  [[nodiscard]] size_t depth() const { return closers_.size(); }
  // What would close everything that is open.
  [[nodiscard]] std::string closing() const;

 private:
  std::string closers_;
  char quote_ = 0;
  bool after_backslash_ = false;
};

}  // namespace lockstep
