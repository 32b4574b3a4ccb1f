#include "text/jinja/value.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "text/jinja/steps.h"
#include "text/utf8.h"

namespace lockstep::jinja {
namespace {

constexpr std::array kKindNames = {"undefined", "none",    "a boolean", "an integer",  "a float",   "a string",
                                   "a list",    "a tuple", "a mapping", "a namespace", "a function"};

// fmt's shortest form changes to an exponent where Python's does, but leaves out ".0".
std::string real_text(double value) {
  std::string text = fmt::format("{}", value);
  if (text.find_first_not_of("-0123456789") == std::string::npos) text += ".0";
  return text;
}

bool is_printable(char32_t code) {
  const char group = utf8proc_category_string(static_cast<utf8proc_int32_t>(code))[0];
  return code == ' ' || (group != 'C' && group != 'Z');
}

std::string string_representation(std::string_view text) {
  const char quote = text.find('\'') != std::string_view::npos && text.find('"') == std::string_view::npos ? '"' : '\'';
  std::string result(1, quote);
  while (!text.empty()) {
    const Utf8Character character = first_character(text);
    const uint32_t code = character.code;
    if (text[0] == quote || code == '\\') result += '\\';
    if (code == '\n' || code == '\r' || code == '\t') {
      result += code == '\n' ? "\\n" : (code == '\r' ? "\\r" : "\\t");
    } else if (is_printable(code)) {
      result += text.substr(0, character.size_bytes);
    } else {
      const int digits = code < 0x100 ? 2 : (code < 0x10000 ? 4 : 8);
      result += fmt::format("\\{}{:0{}x}", "xuU"[digits / 4], code, digits);
    }
    text.remove_prefix(character.size_bytes);
  }
  return result + quote;
}

}  // namespace

void check_size(size_t size_bytes) {
  if (size_bytes > kMostValueBytes) fail("a value is larger than {} MiB", kMostValueBytes >> 20);
}

Dict::Dict(std::initializer_list<std::pair<Value, Value>> items) {
  for (const auto& [key, value] : items) set(key, value);
}

void Dict::set(Value key, Value value) {
  if (const Value* old = find(key)) {
    *const_cast<Value*>(old) = std::move(value);
    return;
  }
  if (key.is_string()) text_keys_.emplace(key.string(), items_.size());
  items_.emplace_back(std::move(key), std::move(value));
}

const Value* Dict::find(const Value& key) const {
  if (key.is_string()) return find_text(key.string());
  const auto found = std::ranges::find(items_, key, &std::pair<Value, Value>::first);
  return found == items_.end() ? nullptr : &found->second;
}

const Value* Dict::find_text(std::string_view key) const {
  const auto found = text_keys_.find(key);
  return found == text_keys_.end() ? nullptr : &items_[found->second].second;
}

Value::Value(std::string text) : kind_(Kind::kString), size_bytes_(sizeof(Value) + text.size()) {
  check_size(size_bytes_);
  spend_on_bytes(size_bytes_);
  held_ = std::make_shared<std::string>(std::move(text));
}

Value::Value(List items, Kind kind) : kind_(kind) {
  for (const Value& item : items) include(item);
  held_ = std::make_shared<List>(std::move(items));
}

Value::Value(Dict items, Kind kind) : kind_(kind) {
  for (const auto& [key, value] : items.items()) {
    include(key);
    include(value);
  }
  held_ = std::make_shared<Dict>(std::move(items));
}

void Value::include(const Value& part) {
  spend(1);
  check_size(size_bytes_ += part.size_bytes_);
  depth_ = std::max(depth_, part.depth_ + 1);
  if (depth_ > kMostValueDepth) fail("a value is nested more than {} deep", kMostValueDepth);
}

Value Value::undefined(std::string name) {
  Value value(std::move(name));
  value.kind_ = Kind::kUndefined;
  return value;
}

Value Value::none() {
  Value value;
  value.kind_ = Kind::kNone;
  return value;
}

Value Value::function(Function function) {
  Value value;
  value.kind_ = Kind::kFunction;
  value.held_ = std::make_shared<Function>(std::move(function));
  return value;
}

Value Value::method(Function function, const Value& object) {
  Value value = Value::function(std::move(function));
  value.include(object);
  return value;
}

Value Value::spelled(double value, std::string spelling) {
  Value number(std::move(spelling));
  number.kind_ = Kind::kReal;
  number.real_ = value;
  return number;
}

void Value::fail_as(std::string_view expected) const {
  if (!is_defined() && held_) fail("'{}' is undefined", held<std::string>());
  fail("expected {}, found {}", expected, kKindNames[static_cast<size_t>(kind_)]);
}

int64_t Value::integer() const {
  if (!is_integral()) fail_as("an integer");
  return integer_;
}

double Value::real() const {
  if (!is_number()) fail_as("a number");
  return is_integral() ? static_cast<double>(integer_) : real_;
}

const std::string& Value::string() const {
  if (!is_string()) fail_as("a string");
  return held<std::string>();
}

const List& Value::list() const {
  if (!is_list()) fail_as("a list");
  return held<List>();
}

const Dict& Value::dict() const {
  if (!is(Kind::kDict) && !is(Kind::kNamespace)) fail_as("a mapping");
  return held<Dict>();
}

Dict& Value::namespace_members() const {
  if (!is(Kind::kNamespace)) fail_as("a namespace");
  return held<Dict>();
}

void Value::clear_if_namespace() const {
  if (is(Kind::kNamespace)) held<Dict>() = Dict();
}

Value Value::call(const Arguments& arguments) const {
  if (!is(Kind::kFunction)) fail_as("a function");
  return held<Function>()(arguments);
}

bool Value::truth() const {
  if (is_number()) return real() != 0;
  if (is_string()) return !string().empty();
  if (is_list() || is(Kind::kDict)) return length() > 0;
  return !is_nothing();
}

std::string Value::text() const {
  if (!is_defined()) return {};
  if (!is_string()) return representation();
  spend_on_bytes(size_bytes_);
  return string();
}

std::string Value::representation() const {
  spend(1 + (is_string() ? size_bytes_ / kBytesPerStep : 0));
  std::string inside;
  switch (kind_) {
    case Kind::kUndefined:
      return "Undefined";
    case Kind::kNone:
      return "None";
    case Kind::kBoolean:
      return truth() ? "True" : "False";
    case Kind::kInteger:
      return std::to_string(integer_);
    case Kind::kReal:
      return held_ ? held<std::string>() : real_text(real_);
    case Kind::kString:
      return string_representation(string());
    case Kind::kList:
    case Kind::kTuple:
      for (const Value& item : list()) inside += (inside.empty() ? "" : ", ") + item.representation();
      return is(Kind::kList) ? "[" + inside + "]" : "(" + inside + (list().size() == 1 ? ",)" : ")");
    case Kind::kDict:
      for (const auto& [key, value] : dict().items()) {
        inside += (inside.empty() ? "" : ", ") + key.representation() + ": " + value.representation();
      }
      return "{" + inside + "}";
    default:
      return is(Kind::kNamespace) ? "<Namespace>" : "<function>";
  }
}

int64_t Value::length() const {
  if (!is_defined()) return 0;
  if (is_list()) return std::ssize(list());
  if (is(Kind::kDict)) return std::ssize(dict().items());
  spend_on_bytes(size_bytes_);
  return std::ranges::count_if(string(), [](unsigned char byte) { return (byte & 0xC0U) != 0x80; });
}

List Value::elements() const {
  if (is_string() || is_list() || is(Kind::kDict)) spend(length());
  List items;
  if (is_string()) {
    check_size(length() * sizeof(Value));
    for (std::string_view rest = string(); !rest.empty(); rest.remove_prefix(items.back().string().size())) {
      items.emplace_back(rest.substr(0, first_character(rest).size_bytes));
    }
  } else if (is(Kind::kDict)) {
    for (const auto& item : dict().items()) items.push_back(item.first);
  } else if (is_defined()) {
    items = list();
  }
  return items;
}

bool Value::operator==(const Value& other) const {
  spend(1 + (is_string() ? std::min(size_bytes_, other.size_bytes_) / kBytesPerStep : 0));
  if (is_integral() && other.is_integral()) return integer_ == other.integer_;
  if (is_number() && other.is_number()) return real() == other.real();
  if (kind_ != other.kind_) return false;
  if (is_nothing() || held_ == other.held_) return true;
  if (is_string()) return string() == other.string();
  if (is_list()) return list() == other.list();
  return is(Kind::kDict) && length() == other.length() && std::ranges::all_of(dict().items(), [&](const auto& item) {
           const Value* value = other.dict().find(item.first);
           return value != nullptr && *value == item.second;
         });
}

Value Arguments::get(size_t index, std::string_view name, const Value& fallback) const {
  if (index < positional.size()) return positional[index];
  const Value* value = named.find_text(name);
  return value == nullptr ? fallback : *value;
}

}  // namespace lockstep::jinja
