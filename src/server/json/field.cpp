#include "server/json/field.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>

#include "server/api/api_error.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

constexpr size_t kMaxQuotedBytes = 60;
constexpr size_t kMaxListItems = 1 << 20;  // but for lists of ids

// Infinite if it is too large, and zero if it is too small. The program never leaves the C locale.
double number_spelled(std::string_view spelling) { return std::strtod(std::string(spelling).c_str(), nullptr); }

}  // namespace

Field Field::operator[](std::string_view key) const {
  if (!missing_key_.empty()) return *this;
  Field found(document_, value_, key);
  if (!*this) return found;
  require_object();
  // Of two equal keys the last counts, as in other readers.
  for (uint32_t name = value_ + 1; name < document_->next(value_); name = document_->next(name + 1)) {
    const std::string_view quoted = document_->spelling(name);
    const bool escaped = quoted.find('\\') != std::string_view::npos;
    if (escaped ? at(name).text() == key : quoted.substr(1, quoted.size() - 2) == key) found = at(name + 1);
  }
  return found;
}

bool Field::equals(double value) const { return is_number() && number_spelled(spelling()) == value; }

bool Field::is_empty() const {
  if (is_list() || is_object()) return document_->next(value_) == value_ + 1;
  return !*this || spelling() == "false" || spelling() == R"("")";
}

std::string Field::text() const {
  if (!is_text()) expected("a string");
  std::string bytes;
  bytes.reserve(spelling().size());
  append_unescaped(spelling().substr(1), bytes);
  return valid_utf8(bytes);
}

bool Field::boolean() const {
  if (!is_boolean()) expected("true or false");
  return first_byte() == 't';
}

double Field::number(double least, double most) const {
  const double value = is_number() ? number_spelled(spelling()) : std::nan("");
  if (value >= least && value <= most) return value;
  expected(fmt::format("a number from {} to {}", least, most));
}

int Field::integer(int least, int most) const {
  const std::string_view digits = spelling();
  int value = 0;
  const auto [stop, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  if (error == std::errc() && stop == digits.data() + digits.size() && value >= least && value <= most) return value;

  // Some clients write whole numbers as 20.0.
  const double wide = is_number() ? number_spelled(digits) : std::nan("");
  const bool unbounded = most == std::numeric_limits<int>::max();
  if (std::isfinite(wide) && wide == std::floor(wide) && wide >= least && (unbounded || wide <= most)) {
    return static_cast<int>(std::min<double>(wide, most));
  }
  expected(unbounded ? fmt::format("a whole number of {} or more", least)
                     : fmt::format("a whole number from {} to {}", least, most));
}

uint64_t Field::wrapped_integer() const {
  std::string_view digits = spelling();
  const bool negative = digits.starts_with('-');
  if (negative) digits.remove_prefix(1);
  if (digits.ends_with(".0")) digits.remove_suffix(2);
  if (digits.find_first_not_of("0123456789") != std::string_view::npos) expected("a whole number");
  uint64_t value = 0;
  for (const char digit : digits) value = value * 10 + static_cast<uint64_t>(digit - '0');
  return negative ? 0 - value : value;
}

std::vector<int32_t> Field::integers(int least, int most) const {
  if (!is_list()) expected("a list of whole numbers");
  const uint32_t end = document_->next(value_);
  std::vector<int32_t> values;
  values.reserve(end - value_);
  for (uint32_t item = value_ + 1; item < end; ++item) values.push_back(at(item).integer(least, most));
  return values;
}

std::string Field::json() const { return *this ? without_half_characters(spelling()) : std::string(); }

std::vector<Field> Field::items() const {
  if (!*this) return {};
  if (!is_list()) expected("a list");
  std::vector<Field> fields;
  for (uint32_t item = value_ + 1; item < document_->next(value_); item = document_->next(item)) {
    if (fields.size() == kMaxListItems) refuse(fmt::format("holds more than {} items", kMaxListItems));
    fields.push_back(at(item));
  }
  return fields;
}

std::vector<std::pair<std::string, Field>> Field::members() const {
  if (!*this) return {};
  require_object();
  std::vector<std::pair<std::string, Field>> fields;
  for (uint32_t name = value_ + 1; name < document_->next(value_); name = document_->next(name + 1)) {
    fields.emplace_back(at(name).text(), at(name + 1));
  }
  return fields;
}

std::optional<Field> Field::first_item() const {
  if (!is_list() || document_->next(value_) == value_ + 1) return std::nullopt;
  return at(value_ + 1);
}

const Field& Field::require_object() const {
  if (!is_object()) expected("an object");
  return *this;
}

// Found only when it is needed, by walking down from the root.
std::string Field::path() const {
  std::string steps;
  for (uint32_t parent = 0; parent != value_;) {
    const uint32_t key_values = at(parent).is_object() ? 1 : 0;
    uint32_t child = parent + 1 + key_values;
    int index = 0;
    for (; document_->next(child) <= value_; ++index) child = document_->next(child) + key_values;
    steps += key_values == 1 ? "." + at(child - 1).text() : fmt::format("[{}]", index);
    parent = child;
  }
  if (!missing_key_.empty()) steps += fmt::format(".{}", missing_key_);
  return steps.starts_with('.') ? steps.substr(1) : steps;
}

void Field::refuse(std::string_view problem) const {
  const size_t quoted = std::min(problem.find(" '"), problem.size());
  refuse(problem.substr(0, quoted), problem.substr(quoted));
}

void Field::refuse(std::string_view problem, std::string_view quotation) const {
  const std::string name = path();
  const std::string reason = fmt::format("{} {}", name.empty() ? "the request" : name, problem);
  throw ApiError(400, reason + std::string(quotation), name).logged_as(reason);
}

void Field::expected(std::string_view what) const {
  if (!missing_key_.empty()) refuse(fmt::format("is missing: it must be {}", what));
  const std::string_view found = spelling();
  refuse(fmt::format("must be {}", what), fmt::format(", not {}{}", valid_utf8(found.substr(0, kMaxQuotedBytes)),
                                                      found.size() > kMaxQuotedBytes ? "..." : ""));
}

}  // namespace lockstep
