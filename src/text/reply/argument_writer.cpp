#include "text/reply/argument_writer.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "text/json_text.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

constexpr unsigned kJsonNumber = kJsonInteger | kJsonFraction;

// The types that a value which starts with `text`, not empty, can have. Some templates show models Python's spellings.
unsigned types_starting_with(std::string_view text) {
  constexpr std::array<std::pair<std::string_view, unsigned>, 6> kWords = {{{"true", kJsonBoolean},
                                                                            {"True", kJsonBoolean},
                                                                            {"false", kJsonBoolean},
                                                                            {"False", kJsonBoolean},
                                                                            {"null", kJsonNull},
                                                                            {"None", kJsonNull}}};
  if (text[0] == '{') return kJsonObject;
  if (text[0] == '[') return kJsonArray;
  if (text[0] == '-' || (text[0] >= '0' && text[0] <= '9')) return kJsonNumber;
  for (const auto& [word, type] : kWords) {
    if (word.starts_with(text)) return type;
  }
  return 0;
}

unsigned type_of_json(std::string_view json) {
  if (json[0] == '"') return kJsonString;
  const unsigned types = types_starting_with(json);
  if (types != kJsonNumber) return types;
  return json.find_first_of(".eE") == std::string_view::npos ? kJsonInteger : kJsonFraction;
}

std::string without_leading_zeros(std::string_view number) {
  const size_t start = number.starts_with('-') ? 1 : 0;
  size_t end = start;
  while (end + 1 < number.size() && number[end] == '0' && number[end + 1] >= '0' && number[end + 1] <= '9') ++end;
  return std::string(number).erase(start, end - start);
}

class SchemaReader {
 public:
  explicit SchemaReader(const nlohmann::json& root) : root_(root) {}

  unsigned types(const nlohmann::json& schema, int depth = 0) {
    if (!may_enter(schema, depth)) return kJsonAny;
    unsigned allowed = types(referred(schema), depth + 1);
    if (schema.contains("type")) allowed &= union_of(schema["type"], type_named);
    if (schema.contains("enum")) allowed &= union_of(schema["enum"], type_of_value);
    if (schema.contains("const")) allowed &= type_of_value(schema["const"]);
    for (const char* key : {"anyOf", "oneOf"}) {
      if (!schema.contains(key)) continue;
      allowed &= union_of(schema[key], [&](const nlohmann::json& choice) { return types(choice, depth + 1); });
    }
    if (schema.contains("allOf")) {
      for (const nlohmann::json& part : schema["allOf"]) allowed &= types(part, depth + 1);
    }
    if (const auto nullable = schema.find("nullable"); nullable != schema.end() && *nullable == true) {
      allowed |= kJsonNull;
    }
    return allowed == 0 ? kJsonAny : allowed;
  }

  void collect_properties(const nlohmann::json& schema, std::map<std::string, unsigned>& found, int depth = 0) {
    if (!may_enter(schema, depth)) return;
    if (schema.contains("properties")) {
      for (const auto& property : schema["properties"].items()) found[property.key()] |= types(property.value());
    }
    collect_properties(referred(schema), found, depth + 1);
    for (const char* key : {"allOf", "anyOf", "oneOf"}) {
      if (!schema.contains(key)) continue;
      for (const nlohmann::json& part : schema[key]) collect_properties(part, found, depth + 1);
    }
  }

 private:
  // References may form cycles, or fan out without end.
  bool may_enter(const nlohmann::json& schema, int depth) {
    return schema.is_object() && depth < 16 && ++visits_ < 50000;
  }

  [[nodiscard]] const nlohmann::json& referred(const nlohmann::json& schema) const {
    static const nlohmann::json nothing;
    const auto reference = schema.find("$ref");
    if (reference == schema.end() || !reference->is_string()) return nothing;
    const auto& target = reference->get_ref<const std::string&>();
    try {
      return target.starts_with('#') ? root_.at(nlohmann::json::json_pointer(target.substr(1))) : nothing;
    } catch (const nlohmann::json::exception&) {
      return nothing;
    }
  }

  // A value that is not a list counts as a list of one.
  static unsigned union_of(const nlohmann::json& items,
                           const std::function<unsigned(const nlohmann::json&)>& types_of) {
    unsigned all = 0;
    for (const nlohmann::json& item : items) all |= types_of(item);
    return all;
  }

  static unsigned type_named(const nlohmann::json& name) {
    static const std::map<std::string_view, unsigned> kTypes = {
        {"string", kJsonString}, {"integer", kJsonInteger}, {"number", kJsonNumber}, {"boolean", kJsonBoolean},
        {"null", kJsonNull},     {"array", kJsonArray},     {"object", kJsonObject}};
    const auto found = name.is_string() ? kTypes.find(name.get_ref<const std::string&>()) : kTypes.end();
    return found == kTypes.end() ? kJsonAny : found->second;
  }

  static unsigned type_of_value(const nlohmann::json& value) { return type_named(value.type_name()); }

  const nlohmann::json& root_;
  int visits_ = 0;
};

}  // namespace

ParameterTypes::ParameterTypes(const std::vector<Tool>& tools) {
  for (const Tool& tool : tools) {
    const nlohmann::json schema = nlohmann::json::parse(tool.parameters, nullptr, false);
    SchemaReader reader(schema);
    Parameters& parameters = tools_[tool.name];
    reader.collect_properties(schema, parameters.named);
    if (schema.contains("additionalProperties")) parameters.others = reader.types(schema["additionalProperties"]);
  }
}

unsigned ParameterTypes::of(const std::string& tool, const std::string& parameter) const {
  const auto parameters = tools_.find(tool);
  if (parameters == tools_.end()) return kJsonAny;
  const auto found = parameters->second.named.find(parameter);
  return found == parameters->second.named.end() ? parameters->second.others : found->second;
}

bool ParameterTypes::has_parameter(const std::string& tool, const std::string& parameter) const {
  const auto parameters = tools_.find(tool);
  return parameters != tools_.end() && parameters->second.named.contains(parameter);
}

bool ParameterTypes::has_parameter_starting(const std::string& tool, std::string_view start) const {
  const auto parameters = tools_.find(tool);
  if (parameters == tools_.end()) return false;
  const auto found = parameters->second.named.lower_bound(std::string(start));
  return found != parameters->second.named.end() && found->first.starts_with(start);
}

void ArgumentWriter::start_call(std::string_view name) {
  name_ = name;
  in_call_ = true;
  has_values_ = false;
  events_->push_back({ReplyEvent::Kind::kCallStart, name_});
}

void ArgumentWriter::start_value(std::string_view key, Source source) {
  write((std::exchange(has_values_, true) ? ", " : "{") + json_quoted(key) + ": ");
  source_ = source;
  allowed_ = types_->of(name_, std::string(key));
  streaming_ = false;
  held_.clear();
}

void ArgumentWriter::append(std::string_view text) {
  if (streaming_) return write(json_escaped(text));
  held_ += text;
  if (must_be_string()) stream_as_string();
}

void ArgumentWriter::stream_as_string() {
  if (!std::exchange(streaming_, true)) write('"' + json_escaped(held_));
}

void ArgumentWriter::end_value() { write(streaming_ ? "\"" : typed_value()); }

void ArgumentWriter::end_call() {
  write(has_values_ ? "}" : "{}");
  events_->push_back({ReplyEvent::Kind::kCallEnd});
  in_call_ = false;
}

void ArgumentWriter::write(std::string text) {
  if (!text.empty()) events_->push_back({ReplyEvent::Kind::kCallArguments, std::move(text)});
}

bool ArgumentWriter::must_be_string() const {
  if (!may_be_string() || source_ == Source::kLiteral) return false;
  return source_ == Source::kQuoted || (!held_.empty() && (types_starting_with(held_) & allowed_) == 0);
}

// A value of a type that the schema forbids is a string if that is allowed, and otherwise stays what it is: the tool's
// own complaint tells the model more than a guess would.
std::string ArgumentWriter::typed_value() const {
  const std::string_view bare = may_be_string() && source_ == Source::kBare ? held_ : trim(held_);
  if (bare.size() != trim(bare).size()) return json_quoted(held_);
  const auto json = as_json(may_be_string() ? std::string(bare) : without_leading_zeros(bare));
  if (!json) return json_quoted(held_);
  const unsigned type = type_of_json(*json);
  if ((type & allowed_) != 0 || (type == kJsonNull && source_ == Source::kLiteral)) return *json;
  return may_be_string() || source_ == Source::kQuoted ? json_quoted(held_) : *json;
}

}  // namespace lockstep
