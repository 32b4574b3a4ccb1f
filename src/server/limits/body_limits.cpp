#include "server/limits/body_limits.h"

#include <algorithm>

#include "server/api/api_error.h"
#include "server/json/json_document.h"

namespace lockstep {
namespace {

constexpr size_t kMostBodyValues = 1 << 24;
constexpr size_t kMostCompoundValues = 1 << 21;

// The peaks that tools/scaling.py finds, rounded up.
constexpr size_t kBytesPerCopiedByte = 3;
constexpr size_t kBytesPerTokenizedByte = 28;
constexpr size_t kBytesPerValue = 8;
constexpr size_t kBytesPerCompoundValue = 160;

// Of the quote that closes the string which opens at `quote`.
size_t closing_quote(std::string_view body, size_t quote) {
  while ((quote = body.find('"', quote + 1)) != std::string_view::npos) {
    const size_t backslashes = quote - 1 - body.find_last_not_of('\\', quote - 1);
    if (backslashes % 2 == 0) return quote;
  }
  return body.size();
}

}  // namespace

BodyCost body_cost(std::string_view body, size_t most_text_bytes) {
  size_t values = 1;
  size_t compound_values = 0;  // strings, lists and objects
  size_t text_bytes = 0;
  for (size_t at = 0; at < body.size(); ++at) {
    const char byte = body[at];
    const bool opens = byte == '[' || byte == '{';
    if ((opens || byte == ',' || byte == ':') && ++values > kMostBodyValues) {
      throw ApiError(400, fmt::format("the request's JSON holds more than {} values", kMostBodyValues));
    }
    if ((opens || byte == '"') && ++compound_values > kMostCompoundValues) {
      throw ApiError(
          400, fmt::format("the request's JSON holds more than {} strings, lists and objects", kMostCompoundValues));
    }
    if (byte != '"') continue;
    const size_t end = closing_quote(body, at);
    text_bytes += end - at;
    at = end;
  }
  const size_t for_text =
      std::max(kBytesPerCopiedByte * text_bytes, kBytesPerTokenizedByte * std::min(text_bytes, most_text_bytes));
  return {.index_bytes = values * sizeof(JsonDocument::Value),
          .reading_bytes = for_text + kBytesPerValue * values + kBytesPerCompoundValue * compound_values};
}

}  // namespace lockstep
