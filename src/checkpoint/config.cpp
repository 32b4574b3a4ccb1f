#include "checkpoint/config.h"

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace lockstep {
namespace {

bool fits_int(const nlohmann::json& value) {
  return value.is_number_integer() && std::abs(value.get<double>()) <= std::numeric_limits<int>::max();
}

// A list or an object is not printed: it may be huge, or deep enough to overflow the stack.
std::string describe_value(const nlohmann::json* value) {
  constexpr size_t kLongest = 60;
  if (value == nullptr) return "nothing";
  if (value->is_structured()) return value->is_array() ? fmt::format("a list of {}", value->size()) : "an object";
  return value->dump(-1, ' ', true).substr(0, kLongest);
}

}  // namespace

nlohmann::json parse_json_object(std::string_view text, std::string_view file) {
  nlohmann::json value;
  try {
    value = nlohmann::json::parse(text);
  } catch (const nlohmann::json::parse_error& error) {
    fail("{}: not valid JSON at byte {} of {}", file, std::min(error.byte, text.size()), text.size());
  } catch (const nlohmann::json::exception&) {
    fail("{}: it holds a number that is out of range", file);
  }
  if (!value.is_object()) fail("{}: expected a JSON object, found {}", file, describe_value(&value));
  return value;
}

Config::Config(std::string_view text, std::string_view file)
    : object_(std::make_shared<nlohmann::json>(parse_json_object(text, file))), place_(fmt::format("{}: ", file)) {}

const nlohmann::json* Config::find(std::string_view key) const {
  const auto entry = object_->find(key);
  return entry == object_->end() || entry->is_null() ? nullptr : &*entry;
}

void Config::refuse(std::string_view key, std::string_view expected) const {
  fail("{}{}: expected {}, found {}", place_, key, expected, describe_value(find(key)));
}

Config Config::inner(std::string_view key, const nlohmann::json* value) const {
  Config config = *this;
  config.object_ = {object_, value};
  config.place_ += fmt::format("{}.", key);
  return config;
}

Config Config::section(std::string_view key) const {
  const nlohmann::json* value = find(key);
  if (value == nullptr || !value->is_object()) refuse(key, "an object");
  return inner(key, value);
}

std::vector<Config> Config::sections(std::string_view key) const {
  std::vector<Config> configs;
  if (!has(key)) return configs;
  for (const auto& item : find(key)->items()) {
    if (!item.value().is_object()) refuse(key, "a list of objects");
    configs.push_back(inner(fmt::format("{}[{}]", key, item.key()), &item.value()));
  }
  return configs;
}

int Config::integer(std::string_view key, std::optional<int> fallback) const {
  const nlohmann::json* value = find(key);
  if (value == nullptr && fallback) return *fallback;
  if (value == nullptr || !fits_int(*value)) refuse(key, "an integer");
  return value->get<int>();
}

int Config::size(std::string_view key, std::optional<int> fallback) const { return count(key, fallback, 1 << 24); }

int Config::count(std::string_view key, std::optional<int> fallback, int most) const {
  const int value = integer(key, fallback);
  if (value < 1 || value > most) refuse(key, fmt::format("an integer from 1 to {}", most));
  return value;
}

double Config::number(std::string_view key, std::optional<double> fallback) const {
  const nlohmann::json* value = find(key);
  if (value == nullptr && fallback) return *fallback;
  if (value == nullptr || !value->is_number()) refuse(key, "a number");
  return value->get<double>();
}

double Config::positive(std::string_view key, std::optional<double> fallback) const {
  const double value = number(key, fallback);
  if (value <= 0) refuse(key, "a number above 0");
  return value;
}

bool Config::flag(std::string_view key, bool fallback) const {
  const nlohmann::json* value = find(key);
  if (value == nullptr) return fallback;
  if (!value->is_boolean()) refuse(key, "true or false");
  return value->get<bool>();
}

std::string Config::text(std::string_view key, const char* fallback) const {
  const nlohmann::json* value = find(key);
  if (value == nullptr && fallback != nullptr) return fallback;
  if (value == nullptr || !value->is_string()) refuse(key, "a string");
  return value->get<std::string>();
}

std::vector<int> Config::integers(std::string_view key) const {
  std::vector<int> values;
  if (!has(key)) return values;
  for (const nlohmann::json& item : *find(key)) {  // a lone value iterates over itself
    if (!fits_int(item)) refuse(key, "a list of integers");
    values.push_back(item.get<int>());
  }
  return values;
}

std::vector<double> Config::numbers(std::string_view key) const {
  std::vector<double> values;
  if (!has(key)) return values;
  for (const nlohmann::json& item : *find(key)) {
    if (!item.is_number()) refuse(key, "a list of numbers");
    values.push_back(item.get<double>());
  }
  return values;
}

std::vector<std::string> Config::texts(std::string_view key) const {
  std::vector<std::string> values;
  if (!has(key)) return values;
  for (const nlohmann::json& item : *find(key)) {
    if (!item.is_string()) refuse(key, "a list of strings");
    values.push_back(item.get<std::string>());
  }
  return values;
}

}  // namespace lockstep
