// Template values to and from JSON, as Python's json module does it.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "text/jinja/value.h"

namespace lockstep::jinja {

struct JsonReading {
  // 1.50 stays 1.50, so that what a model wrote renders as it was written.
  bool keep_number_spelling = false;
  // Applied to each string and key, if set.
  std::function<std::string(std::string_view)> change_string;
};

// Empty if `text` is not JSON, or is more deeply nested than a template's values leave room for.
std::optional<Value> read_json(std::string_view text, const JsonReading& reading = {});

struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
};

std::string write_json(const Value& value, const JsonStyle& style = {});

}  // namespace lockstep::jinja
