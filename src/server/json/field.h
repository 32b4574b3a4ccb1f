#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/json/json_document.h"

namespace lockstep {

// A value of a request, or the place where one is missing. Null counts as missing. A reader that finds the wrong type
// throws an ApiError that gives the field's path, what was expected and what was found.
class Field {
 public:
  explicit Field(const JsonDocument& document) : document_(&document) {}

  // A member of this object. Those of a missing object are missing. `key` must outlive the result.
  Field operator[](std::string_view key) const;
  // This field, or `other` if only that one is there: for fields with several spellings.
  [[nodiscard]] Field otherwise(const Field& other) const { return *this || !other ? *this : other; }

  explicit operator bool() const { return first_byte() != 'n'; }
  [[nodiscard]] bool is_text() const { return first_byte() == '"'; }
  [[nodiscard]] bool is_list() const { return first_byte() == '['; }
  [[nodiscard]] bool is_object() const { return first_byte() == '{'; }
  [[nodiscard]] bool is_boolean() const { return first_byte() == 't' || first_byte() == 'f'; }
  [[nodiscard]] bool is_number() const { return first_byte() == '-' || (first_byte() >= '0' && first_byte() <= '9'); }
  [[nodiscard]] bool equals(double value) const;
  // It asks for nothing: missing, false, or a string, list or object with nothing in it.
  [[nodiscard]] bool is_empty() const;

  [[nodiscard]] std::string text() const;  // valid UTF-8
  [[nodiscard]] bool boolean() const;
  [[nodiscard]] double number(double least, double most) const;
  // With the default `most`, anything larger is clamped to it.
  [[nodiscard]] int integer(int least, int most = std::numeric_limits<int>::max()) const;
  [[nodiscard]] uint64_t wrapped_integer() const;  // modulo 2^64
  [[nodiscard]] std::vector<int32_t> integers(int least, int most) const;

  [[nodiscard]] std::string text_or(std::string_view fallback) const { return *this ? text() : std::string(fallback); }
  [[nodiscard]] bool boolean_or(bool fallback) const { return *this ? boolean() : fallback; }
  // For what an agent may have left in any shape: a string's text, another value's JSON, or nothing.
  [[nodiscard]] std::string any_text() const { return is_text() ? text() : json(); }
  [[nodiscard]] std::string json() const;  // as it was spelled; empty if missing
  // Its very bytes, half characters included.
  [[nodiscard]] std::string_view spelling() const {
    return missing_key_.empty() ? document_->spelling(value_) : "null";
  }

  // None if the field is missing.
  [[nodiscard]] std::vector<Field> items() const;
  [[nodiscard]] std::vector<std::pair<std::string, Field>> members() const;
  [[nodiscard]] std::optional<Field> first_item() const;
  // Whether the key is there, even if its value is null.
  [[nodiscard]] bool is_written() const { return missing_key_.empty(); }
  // Returns this field.
  const Field& require_object() const;

  [[nodiscard]] std::string path() const;
  // "PATH PROBLEM"
  // What `problem` quotes of the request stands in single quotes. The log leaves out all from there on.
  [[noreturn]] void refuse(std::string_view problem) const;
  [[noreturn]] void refuse(std::string_view problem, std::string_view quotation) const;
  // "PATH must be WHAT, not VALUE"
  [[noreturn]] void expected(std::string_view what) const;

 private:
  Field(const JsonDocument* document, uint32_t value, std::string_view missing_key = {})
      : document_(document), value_(value), missing_key_(missing_key) {}

  [[nodiscard]] Field at(uint32_t value) const { return {document_, value}; }
  [[nodiscard]] char first_byte() const { return spelling().front(); }

  const JsonDocument* document_;
  uint32_t value_ = 0;
  std::string_view missing_key_;  // if not empty, `value_` is the object that lacks it
};

}  // namespace lockstep
