// JSON whose numbers keep their digits. One that is no 64-bit integer is held as a binary value: its text.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "text/grammar/schema/decimal.h"

namespace lockstep::grammar {

using Json = nlohmann::json;

enum Types : unsigned {
  kNull = 1,
  kBoolean = 2,
  kInteger = 4,
  kFraction = 8,
  kString = 16,
  kArray = 32,
  kObject = 64,
  kNumber = kInteger | kFraction,
  kAnyType = 127,
};

// Throws an Error for what is not JSON, or nests deeper. Of a key that is repeated, the last value counts.
Json parse_exact(std::string_view text, int most_depth);

unsigned type_of(const Json& value);
std::string number_text(const Json& number);
inline Decimal decimal_of(const Json& number) { return Decimal::of(number_text(number)); }

// Equal values, and only those, have the same text. A string's is a quote and its characters.
std::string identity_of(const Json& value);
inline std::string string_identity(std::string_view text) { return std::string("\"").append(text); }

}  // namespace lockstep::grammar
