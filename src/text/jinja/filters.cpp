// Jinja's filters and tests. Where Jinja gives a generator, these give a list.
#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/json.h"
#include "text/jinja/operators.h"
#include "text/utf8.h"

namespace lockstep::jinja {
namespace {

using Kind = Value::Kind;
using Filter = Value (*)(const Value&, const Arguments&);
using Test = bool (*)(const Value&, const Value& argument);

Value call_method(const Value& object, std::string_view name, const Arguments& arguments = {}) {
  return find_method(object, name)->call(arguments);
}

Arguments arguments_from(const Arguments& arguments, size_t first) {
  const List& all = arguments.positional;
  return {List(all.begin() + std::min(first, all.size()), all.end()), arguments.named};
}

// `path` is an index, or names with dots between them; none gives the item itself.
Value follow_path(Value item, const Value& path) {
  if (path.is_nothing()) return item;
  if (!path.is_string()) return get_item(item, path);
  for (const Value& name : call_method(path, "split", {{"."}}).elements()) {
    item = get_item(item, call_method(name, "isdigit").truth() ? apply_filter("int", name, {}) : name);
  }
  return item;
}

// Orders and tells apart items by a path into them, without regard to case unless asked.
class ItemKey {
 public:
  ItemKey(const Arguments& arguments, size_t case_index, Value path)
      : keeps_case_(arguments.get(case_index, "case_sensitive").truth()), path_(std::move(path)) {}

  Value operator()(const Value& item) const {
    Value key = follow_path(item, path_);
    return key.is_string() && !keeps_case_ ? call_method(key, "lower") : key;
  }

 private:
  bool keeps_case_;
  Value path_;
};

Value sorted_items(List items, const ItemKey& key, bool reverse) {
  const auto comes_first = [&](const Value& a, const Value& b) { return reverse ? is_less(b, a) : is_less(a, b); };
  std::ranges::stable_sort(items, comes_first, key);
  return items;
}

Value dictsort_filter(const Value& value, const Arguments& arguments) {
  const ItemKey key(arguments, 0, int64_t{arguments.get(1, "by") == Value("value") ? 1 : 0});
  return sorted_items(apply_filter("items", value, {}).list(), key, arguments.get(2, "reverse").truth());
}

template <bool kLargest>
Value extreme_filter(const Value& value, const Arguments& arguments) {
  const ItemKey key(arguments, 0, arguments.get(1, "attribute"));
  return get_item(sorted_items(value.elements(), key, kLargest), int64_t{0});
}

Value unique_filter(const Value& value, const Arguments& arguments) {
  const ItemKey key(arguments, 0, arguments.get(1, "attribute"));
  Dict firsts;
  for (const Value& item : value.elements()) {
    if (firsts.find(key(item)) == nullptr) firsts.set(key(item), item);
  }
  return call_method(firsts, "values");
}

Value map_filter(const Value& value, const Arguments& arguments) {
  List items = value.truth() ? value.elements() : List();
  const Arguments rest = arguments_from(arguments, 1);
  for (Value& item : items) {
    if (arguments.positional.empty()) {
      item = follow_path(item, arguments.get(0, "attribute"));
      if (!item.is_defined()) item = arguments.get(1, "default", item);
    } else {
      item = apply_filter(arguments.positional[0].string(), item, rest);
    }
  }
  return items;
}

template <bool kKeep, bool kByPath>
Value select_filter(const Value& value, const Arguments& arguments) {
  const size_t test_index = kByPath ? 1 : 0;
  const Value test = arguments.get(test_index, "");
  const Arguments rest = arguments_from(arguments, test_index + 1);
  List items = value.truth() ? value.elements() : List();
  std::erase_if(items, [&](const Value& item) {
    const Value subject = kByPath ? follow_path(item, arguments.get(0, "")) : item;
    return (test.is_defined() ? apply_test(test.string(), subject, rest) : subject.truth()) != kKeep;
  });
  return items;
}

Value join_filter(const Value& value, const Arguments& arguments) {
  List texts = value.elements();
  for (Value& item : texts) item = follow_path(item, arguments.get(1, "attribute")).text();
  return call_method(arguments.get(0, "d").text(), "join", {{std::move(texts)}});
}

Value sum_filter(const Value& value, const Arguments& arguments) {
  Value sum = arguments.get(1, "start", int64_t{0});
  for (const Value& item : value.elements()) {
    sum = apply_operator("+", sum, follow_path(item, arguments.get(0, "attribute")));
  }
  return sum;
}

Value default_filter(const Value& value, const Arguments& arguments) {
  const bool missing = arguments.get(1, "boolean").truth() ? !value.truth() : !value.is_defined();
  return missing ? arguments.get(0, "default_value", "") : value;
}

std::string indentation(const Value& width) {
  return width.is_string() ? width.string() : repeated(" ", width.integer());
}

Value indent_filter(const Value& value, const Arguments& arguments) {
  const std::string margin = indentation(arguments.get(0, "width", int64_t{4}));
  List lines = call_method(value.string() + "\n", "splitlines").list();
  for (Value& line : lines) {
    const bool first = &line == lines.data();
    if (first ? arguments.get(1, "first").truth() : line.truth() || arguments.get(2, "blank").truth()) {
      line = margin + line.string();
    }
  }
  return call_method("\n", "join", {{std::move(lines)}});
}

// The signature is the one that transformers puts in place of Jinja's.
Value tojson_filter(const Value& value, const Arguments& arguments) {
  JsonStyle style{.ensure_ascii = arguments.get(0, "ensure_ascii").truth(),
                  .sort_keys = arguments.get(3, "sort_keys").truth()};
  if (const Value indent = arguments.get(1, "indent"); !indent.is_nothing()) {
    style.indent = indentation(indent);
    style.item_separator = ",";
  }
  if (const Value separators = arguments.get(2, "separators"); !separators.is_nothing()) {
    style.item_separator = get_item(separators, int64_t{0}).string();
    style.key_separator = get_item(separators, int64_t{1}).string();
  }
  return write_json(value, style);
}

Value float_filter(const Value& value, const Arguments& arguments) {
  if (value.is_number() || !value.is_defined()) return value.real();
  const std::string_view text = value.is_string() ? trim(value.string()) : "";
  double number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? number : arguments.get(0, "default", 0.0);
}

Value int_filter(const Value& value, const Arguments& arguments) {
  if (value.is_integral()) return value.integer();
  const Value number = float_filter(value, {{Value::none()}});
  if (number.is_number() && std::abs(number.real()) < 0x1p63) return static_cast<int64_t>(number.real());
  return arguments.get(0, "default", int64_t{0});
}

Value round_filter(const Value& value, const Arguments& arguments) {
  const int digits = static_cast<int>(std::clamp<int64_t>(arguments.get(0, "precision", false).integer(), 0, 17));
  const std::string method = arguments.get(1, "method", "common").string();
  if (method == "common") {
    return value.is_integral() ? value : float_filter(fmt::format("{:.{}f}", value.real(), digits), {});
  }
  const double scale = std::pow(10.0, digits);
  return (method == "ceil" ? std::ceil(value.real() * scale) : std::floor(value.real() * scale)) / scale;
}

Value escape_filter(const Value& value, const Arguments& /*arguments*/) {
  Value text = value.text();
  for (const auto& [from, to] :
       {std::pair("&", "&amp;"), {"<", "&lt;"}, {">", "&gt;"}, {"'", "&#39;"}, {"\"", "&#34;"}}) {
    text = call_method(text, "replace", {{from, to}});
  }
  return text;
}

template <int64_t kIndex>
Value element_filter(const Value& value, const Arguments& /*arguments*/) {
  return get_item(value.is_list() ? value : value.elements(), kIndex);
}

Value length_filter(const Value& value, const Arguments& /*arguments*/) { return value.length(); }

const std::map<std::string_view, Filter>& filters() {
  static const std::map<std::string_view, Filter> table = {
      {"abs", [](const Value& value,
                 const Arguments&) { return apply_operator("*", value, int64_t{value.real() < 0 ? -1 : 1}); }},
      {"count", length_filter},
      {"d", default_filter},
      {"default", default_filter},
      {"dictsort", dictsort_filter},
      {"e", escape_filter},
      {"escape", escape_filter},
      {"first", element_filter<0>},
      {"float", float_filter},
      {"format",
       [](const Value& value, const Arguments& arguments) {
         return apply_operator("%", value.text(), Value(arguments.positional, Kind::kTuple));
       }},
      {"indent", indent_filter},
      {"int", int_filter},
      {"items",
       [](const Value& value, const Arguments&) {
         return value.is_defined() ? call_method(value.dict(), "items") : Value(List());
       }},
      {"join", join_filter},
      {"last", element_filter<-1>},
      {"length", length_filter},
      {"list", [](const Value& value, const Arguments&) -> Value { return value.elements(); }},
      {"map", map_filter},
      {"max", extreme_filter<true>},
      {"min", extreme_filter<false>},
      {"reject", select_filter<false, false>},
      {"rejectattr", select_filter<false, true>},
      {"reverse",
       [](const Value& value, const Arguments&) {
         return get_slice(value.is_string() ? value : value.elements(), {}, {}, int64_t{-1});
       }},
      {"round", round_filter},
      {"safe", [](const Value& value, const Arguments&) -> Value { return value.text(); }},
      {"select", select_filter<true, false>},
      {"selectattr", select_filter<true, true>},
      {"sort",
       [](const Value& value, const Arguments& arguments) {
         const ItemKey key(arguments, 1, arguments.get(2, "attribute"));
         return sorted_items(value.elements(), key, arguments.get(0, "reverse").truth());
       }},
      {"string", [](const Value& value, const Arguments&) -> Value { return value.text(); }},
      {"sum", sum_filter},
      {"tojson", tojson_filter},
      {"trim",
       [](const Value& value, const Arguments& arguments) { return call_method(value.text(), "strip", arguments); }},
      {"unique", unique_filter},
  };
  return table;
}

template <Kind kKind>
bool kind_test(const Value& value, const Value& /*argument*/) {
  return value.is(kKind);
}

// Jinja's undefined value has a length and can be looped over.
bool container_test(const Value& value, const Value& /*argument*/) {
  return value.is_string() || value.is_list() || value.is(Kind::kDict) || !value.is_defined();
}

bool divisible_test(const Value& value, const Value& divisor) { return !apply_operator("%", value, divisor).truth(); }

bool has_only_case(const Value& value, std::string_view wanted, std::string_view other) {
  const Value text = value.text();
  return call_method(text, wanted) == text && call_method(text, other) != text;
}

const std::map<std::string_view, Test>& tests() {
  static const std::map<std::string_view, Test> table = {
      {"boolean", kind_test<Kind::kBoolean>},
      {"callable", kind_test<Kind::kFunction>},
      {"defined", [](const Value& value, const Value&) { return value.is_defined(); }},
      {"divisibleby", divisible_test},
      {"even", [](const Value& value, const Value&) { return divisible_test(value, int64_t{2}); }},
      {"false", [](const Value& value, const Value&) { return value.is(Kind::kBoolean) && !value.truth(); }},
      {"float", kind_test<Kind::kReal>},
      {"integer", kind_test<Kind::kInteger>},
      {"iterable", container_test},
      {"lower", [](const Value& value, const Value&) { return has_only_case(value, "lower", "upper"); }},
      {"mapping", kind_test<Kind::kDict>},
      {"none", kind_test<Kind::kNone>},
      {"number", [](const Value& value, const Value&) { return value.is_number(); }},
      {"odd", [](const Value& value, const Value&) { return !divisible_test(value, int64_t{2}); }},
      {"sameas", [](const Value& value, const Value& other) { return value.is(other.kind()) && value == other; }},
      {"sequence", container_test},
      {"string", kind_test<Kind::kString>},
      {"true", [](const Value& value, const Value&) { return value.is(Kind::kBoolean) && value.truth(); }},
      {"undefined", kind_test<Kind::kUndefined>},
      {"upper", [](const Value& value, const Value&) { return has_only_case(value, "upper", "lower"); }},
  };
  return table;
}

}  // namespace

Value apply_filter(std::string_view name, const Value& value, const Arguments& arguments) {
  if (const auto filter = filters().find(name); filter != filters().end()) return filter->second(value, arguments);
  for (const std::string_view method : {"capitalize", "lower", "replace", "title", "upper"}) {
    if (name == method) return call_method(value.text(), method, arguments);
  }
  fail("there is no filter named '{}'", name);
}

bool apply_test(std::string_view name, const Value& value, const Arguments& arguments) {
  static const std::map<std::string_view, std::string_view> comparisons = {
      {"eq", "=="}, {"equalto", "=="}, {"ne", "!="},         {"lt", "<"},  {"lessthan", "<"},
      {"le", "<="}, {"gt", ">"},       {"greaterthan", ">"}, {"ge", ">="}, {"in", "in"},
  };
  const Value argument = arguments.get(0, "");
  if (const auto test = tests().find(name); test != tests().end()) return test->second(value, argument);
  for (const auto& [word, symbol] : comparisons) {
    if (name == word || name == symbol) return compare(symbol, value, argument);
  }
  fail("there is no test named '{}'", name);
}

}  // namespace lockstep::jinja
