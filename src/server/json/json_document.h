// An index over a JSON text. Requests need three things that a general library's tree does not give: each value's own
// spelling, so that a tool call renders back to the tokens it came from; tolerance for the half characters that agents
// leave when they cut a string; and a prompt of 100,000 ids read in about a millisecond.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

inline constexpr int kMaxJsonDepth = 128;

class JsonDocument {
 public:
  // Values are numbered in the order in which they start, the root first. An object's keys are values too.
  struct Value {
    uint32_t begin = 0;
    uint32_t end = 0;
    uint32_t next = 0;  // the first value that is not inside this one
  };

  // `text` must outlive the document. Throws an ApiError that says at which byte it stops being JSON in UTF-8.
  explicit JsonDocument(std::string_view text);

  [[nodiscard]] uint32_t next(uint32_t value) const { return values_[value].next; }
  [[nodiscard]] std::string_view spelling(uint32_t value) const {
    return text_.substr(values_[value].begin, values_[value].end - values_[value].begin);
  }

 private:
  std::string_view text_;
  std::vector<Value> values_;
};

bool is_json(std::string_view text);

// JSON text with U+FFFD for half a surrogate pair and for bytes that are not UTF-8, so that any reader takes it.
std::string without_half_characters(std::string_view json);

// Appends what `escaped`, the inside of a JSON string, stands for, with U+FFFD for half a surrogate pair. It stops at
// the closing quote, or at an escape that is not whole yet, and returns the bytes that it has read.
size_t append_unescaped(std::string_view escaped, std::string& text);

}  // namespace lockstep
