#include "text/jinja/json.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/jinja/operators.h"
#include "text/jinja/steps.h"
#include "text/json_text.h"
#include "text/utf8.h"

namespace lockstep::jinja {
namespace {

// Messages and loops wrap what is read in a few more levels.
constexpr size_t kMostJsonDepth = kMostValueDepth - 16;

class ValueBuilder final : public nlohmann::json_sax<nlohmann::json> {
 public:
  explicit ValueBuilder(const JsonReading& reading) : reading_(reading) {}

  [[nodiscard]] Value result() const { return open_.front().front(); }

  bool null() override { return add(Value::none()); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(int64_t value) override { return add(value); }
  bool number_unsigned(uint64_t value) override {
    if (std::in_range<int64_t>(value)) return add(static_cast<int64_t>(value));
    return number_float(static_cast<double>(value), std::to_string(value));
  }
  bool number_float(double value, const std::string& spelling) override {
    const bool is_long_integer = spelling.find_first_of(".eE") == std::string::npos;
    return add(is_long_integer || reading_.keep_number_spelling ? Value::spelled(value, spelling) : Value(value));
  }
  bool string(std::string& text) override {
    return add(reading_.change_string ? reading_.change_string(text) : std::move(text));
  }
  bool key(std::string& text) override { return string(text); }
  bool start_array(size_t /*size*/) override {
    open_.emplace_back();
    return open_.size() <= kMostJsonDepth;
  }
  bool start_object(size_t size) override { return start_array(size); }
  bool end_array() override { return add(close()); }
  bool end_object() override {
    const List items = close();
    Dict members;
    for (size_t i = 0; i < items.size(); i += 2) members.set(items[i], items[i + 1]);
    return add(std::move(members));
  }
  bool binary(binary_t& /*bytes*/) override { return false; }
  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& /*error*/) override {
    return false;
  }

 private:
  bool add(Value value) {
    open_.back().push_back(std::move(value));
    return true;
  }

  List close() {
    List items = std::move(open_.back());
    open_.pop_back();
    return items;
  }

  const JsonReading& reading_;
  std::vector<List> open_{1};  // an object's keys and values take turns
};

// Bytes that are not UTF-8 pass, so that a tokenizer's guard marks do.
std::string with_ascii_escapes(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const Utf8Character character = first_character(text);
    const uint32_t code = character.code;
    if (!character.valid || code < 0x7F) {
      result += text.substr(0, character.size_bytes);
    } else if (code < 0x10000) {
      result += fmt::format("\\u{:04x}", code);
    } else {
      result += fmt::format("\\u{:04x}\\u{:04x}", 0xD800 + ((code - 0x10000) >> 10), 0xDC00 + (code & 0x3FFU));
    }
    text.remove_prefix(character.size_bytes);
  }
  return result;
}

class JsonWriter {
 public:
  explicit JsonWriter(const JsonStyle& style) : style_(style) {}

  void write(const Value& value) {
    if (value.is_string()) {
      text += style_.ensure_ascii ? with_ascii_escapes(json_quoted(value.string())) : json_quoted(value.string());
    } else if (value.is(Value::Kind::kNone)) {
      text += "null";
    } else if (value.is(Value::Kind::kBoolean)) {
      text += value.truth() ? "true" : "false";
    } else if (value.is_number()) {
      text += value.representation();
    } else if (value.is_list() || value.is(Value::Kind::kDict)) {
      write_container(value);
    } else {
      value.fail_as("a value that JSON can hold");
    }
  }

  std::string text;

 private:
  void write_container(const Value& container) {
    const bool is_object = !container.is_list();
    text += is_object ? '{' : '[';
    ++level_;
    is_object ? write_members(container.dict()) : write_items(container.list());
    --level_;
    if (container.truth()) break_line();
    text += is_object ? '}' : ']';
  }

  void write_items(const List& items) {
    for (const Value& item : items) {
      start_item(&item == items.data());
      write(item);
    }
  }

  void write_members(const Dict& dict) {
    auto members = dict.items();
    if (style_.sort_keys) std::ranges::stable_sort(members, is_less, &std::pair<Value, Value>::first);
    for (const auto& member : members) {
      start_item(&member == members.data());
      write(member.first.is_string() ? member.first : write_json(member.first));
      text += style_.key_separator;
      write(member.second);
    }
  }

  void start_item(bool first) {
    spend(1);
    if (!first) text += style_.item_separator;
    break_line();
  }

  void break_line() {
    if (style_.indent) text += '\n' + repeated(*style_.indent, level_);
    check_size(text.size());
  }

  const JsonStyle& style_;
  int level_ = 0;
};

}  // namespace

std::optional<Value> read_json(std::string_view text, const JsonReading& reading) {
  ValueBuilder builder(reading);
  if (!nlohmann::json::sax_parse(text, &builder)) return std::nullopt;
  return builder.result();
}

std::string write_json(const Value& value, const JsonStyle& style) {
  JsonWriter writer(style);
  writer.write(value);
  return std::move(writer.text);
}

}  // namespace lockstep::jinja
