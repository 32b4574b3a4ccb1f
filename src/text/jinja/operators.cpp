#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/steps.h"

namespace lockstep::jinja {
namespace {

// Python's integers have no limit. Ours have 64 bits, and say so.
int64_t narrowed(__int128_t value) {
  if (value < std::numeric_limits<int64_t>::min() || value > std::numeric_limits<int64_t>::max()) {
    fail("an integer does not fit in 64 bits");
  }
  return static_cast<int64_t>(value);
}

Value integer_result(std::string_view symbol, __int128_t left, __int128_t right) {
  if (symbol == "+") return narrowed(left + right);
  if (symbol == "-") return narrowed(left - right);
  if (symbol == "*") return narrowed(left * right);
  if (symbol == "**") {
    int64_t power = 1;
    // Past 64 factors, a power either overflows or depends only on whether their count is even.
    for (auto i = std::min<__int128_t>(right, 64 + right % 2); i > 0; --i) power = narrowed(power * left);
    return power;
  }
  const __int128_t remainder = (left % right + right) % right;
  return narrowed(symbol == "%" ? remainder : (left - remainder) / right);
}

Value real_result(std::string_view symbol, double left, double right) {
  if (symbol == "+") return left + right;
  if (symbol == "-") return left - right;
  if (symbol == "*") return left * right;
  if (symbol == "/") return left / right;
  if (symbol == "**") return std::pow(left, right);
  double remainder = std::fmod(left, right);
  if (remainder != 0 && (remainder < 0) != (right < 0)) remainder += right;
  return symbol == "%" ? remainder : std::round((left - remainder) / right);
}

// The % operator of strings, without widths or flags.
std::string interpolated(std::string_view format, const Value& arguments) {
  const List values = arguments.is(Value::Kind::kTuple) ? arguments.list() : List{arguments};
  std::string text;
  size_t used = 0;
  for (size_t at = 0; at < format.size(); ++at) {
    if (format[at] != '%') {
      text += format[at];
      continue;
    }
    const std::string_view code = format.substr(++at, 1);
    if (code == "%") {
      text += '%';
      continue;
    }
    if (code != "s" && code != "d" && code != "r") fail("the format %{} is not served", code);
    if (used == values.size()) fail("a format string has more fields than its {} values", used);
    const Value& value = values[used++];
    text += code == "s" ? value.text() : (code == "r" ? value.representation() : std::to_string(value.integer()));
    check_size(text.size());
  }
  return text;
}

Value sequence_result(std::string_view symbol, const Value& left, const Value& right) {
  if (left.is_string()) {
    if (symbol == "+") return left.string() + right.string();
    if (symbol == "*") return repeated(left.string(), right.integer());
    if (symbol == "%") return interpolated(left.string(), right);
  } else if (symbol == "+") {
    List items = left.list();
    items.insert(items.end(), right.list().begin(), right.list().end());
    return {std::move(items), left.kind()};
  } else if (symbol == "*") {
    const int64_t times = std::clamp<int64_t>(right.integer(), 0, kMostValueBytes);
    check_size(times * left.size_bytes());
    spend(times);
    List items;
    for (int64_t i = 0; i < times; ++i) items.insert(items.end(), left.list().begin(), left.list().end());
    return {std::move(items), left.kind()};
  }
  left.fail_as("a number");
}

bool contains(const Value& container, const Value& item) {
  if (container.is_string()) {
    spend_on_bytes(container.size_bytes());
    return container.string().find(item.string()) != std::string::npos;
  }
  if (container.is(Value::Kind::kDict)) return container.dict().find(item) != nullptr;
  return container.is_defined() && std::ranges::find(container.list(), item) != container.list().end();
}

std::optional<Value> stored_item(const Value& object, const Value& key) {
  if (!object.is_defined()) object.fail_as("a value to look into");
  if (object.is(Value::Kind::kDict) || object.is(Value::Kind::kNamespace)) {
    if (const Value* item = object.dict().find(key)) return *item;
  } else if (key.is_integral() && (object.is_list() || object.is_string())) {
    const int64_t size = object.length();
    const int64_t index = key.integer() + (key.integer() < 0 ? size : 0);
    if (index >= 0 && index < size) return object.is_list() ? object.list()[index] : object.elements()[index];
  }
  return std::nullopt;
}

}  // namespace

Value apply_operator(std::string_view symbol, const Value& left, const Value& right) {
  if (symbol == "~") return left.text() + right.text();
  if (left.is_string() || left.is_list()) return sequence_result(symbol, left, right);
  if (symbol == "*" && (right.is_string() || right.is_list())) return apply_operator(symbol, right, left.integer());
  const double left_real = left.real();
  const double right_real = right.real();
  if (right_real == 0 && (symbol[0] == '/' || symbol == "%")) fail("division by zero");
  if (left.is_integral() && right.is_integral() && symbol != "/" && (symbol != "**" || right_real >= 0)) {
    return integer_result(symbol, left.integer(), right.integer());
  }
  return real_result(symbol, left_real, right_real);
}

bool is_less(const Value& left, const Value& right) {
  spend(1 + (left.is_string() ? left.size_bytes() / kBytesPerStep : 0));
  if (left.is_string()) return left.string() < right.string();
  if (left.is_list()) return std::ranges::lexicographical_compare(left.list(), right.list(), is_less);
  if (left.is_integral() && right.is_integral()) return left.integer() < right.integer();
  return left.real() < right.real();
}

bool compare(std::string_view symbol, const Value& left, const Value& right) {
  if (symbol == "==" || symbol == "!=") return (left == right) == (symbol == "==");
  if (symbol.ends_with("in")) return contains(right, left) == (symbol == "in");
  const Value& lower = symbol[0] == '<' ? left : right;
  const Value& upper = symbol[0] == '<' ? right : left;
  return is_less(lower, upper) || (symbol.ends_with('=') && left == right);
}

Value get_attribute(const Value& object, const std::string& name) {
  if (auto method = find_method(object, name)) return *std::move(method);
  return get_item(object, name);
}

Value get_item(const Value& object, const Value& key) {
  auto item = stored_item(object, key);
  if (!item && key.is_string()) item = find_method(object, key.string());
  return item ? *std::move(item) : Value::undefined(key.text());
}

Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step) {
  if (!object.is_list() && !object.is_string()) object.fail_as("a list or a string");
  const int64_t size = object.length();
  const int64_t stride = step.is_nothing() ? 1 : std::clamp(step.integer(), -size - 1, size + 1);
  if (stride == 0) fail("a slice's step cannot be zero");
  const int64_t lowest = stride > 0 ? 0 : -1;
  const auto position = [&](const Value& index, bool at_front) {
    if (index.is_nothing()) return at_front ? lowest : lowest + size;
    return std::clamp(index.integer() + (index.integer() < 0 ? size : 0), lowest, lowest + size);
  };

  std::vector<size_t> character_starts;
  if (object.is_string()) {
    const std::string& text = object.string();
    for (size_t at = 0; at <= text.size(); ++at) {
      if ((static_cast<unsigned char>(text[at]) & 0xC0U) != 0x80) character_starts.push_back(at);
    }
  }
  List items;
  std::string text;
  const int64_t end = position(stop, stride < 0);
  for (int64_t i = position(start, stride > 0); stride > 0 ? i < end : i > end; i += stride) {
    if (object.is_list()) {
      items.push_back(object.list()[i]);
    } else {
      text.append(object.string(), character_starts[i], character_starts[i + 1] - character_starts[i]);
    }
  }
  return object.is_list() ? Value(std::move(items), object.kind()) : Value(std::move(text));
}

std::string repeated(std::string_view text, int64_t times) {
  times = text.empty() ? 0 : std::clamp<int64_t>(times, 0, kMostValueBytes + 1);
  check_size(text.size() * times);
  spend_on_bytes(text.size() * times);
  std::string result;
  for (int64_t i = 0; i < times; ++i) result += text;
  return result;
}

}  // namespace lockstep::jinja
