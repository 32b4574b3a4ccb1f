// Python's methods of strings, lists and mappings that leave them unchanged, and the global functions.
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <ctime>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/steps.h"
#include "text/utf8.h"

namespace lockstep::jinja {
namespace {

using Method = Value (*)(const Value&, const Arguments&);
using MethodTable = std::map<std::string_view, Method>;

constexpr size_t kNowhere = std::string_view::npos;
constexpr int64_t kMostRangeItems = 100000;  // as in Jinja's sandbox

std::string_view stripped(std::string_view text, const Value& characters, bool start, bool end) {
  if (characters.is_nothing()) return start && end ? trim(text) : (start ? trim_start(text) : trim_end(text));
  const List set = characters.elements();
  for (size_t before = 0; before != text.size();) {
    before = text.size();
    spend(set.size());
    for (const Value& character : set) {
      if (start && text.starts_with(character.string())) text.remove_prefix(character.string().size());
      if (end && text.ends_with(character.string())) text.remove_suffix(character.string().size());
    }
  }
  return text;
}

template <bool kStart, bool kEnd>
Value strip_method(const Value& self, const Arguments& arguments) {
  return stripped(self.string(), arguments.get(0, "chars"), kStart, kEnd);
}

// Where the first or the last separator starts and ends; with none given, a run of spaces.
std::optional<std::pair<size_t, size_t>> find_separator(std::string_view text, const Value& separator, bool last) {
  if (!separator.is_nothing()) {
    if (separator.string().empty()) fail("a separator cannot be empty");
    const size_t at = last ? text.rfind(separator.string()) : text.find(separator.string());
    return at == kNowhere ? std::nullopt : std::optional(std::pair(at, at + separator.string().size()));
  }
  for (size_t step = 0; step < text.size(); ++step) {
    const size_t at = last ? text.size() - 1 - step : step;
    if (is_space(first_character(text.substr(at)).code)) {
      return std::pair(trim_end(text.substr(0, at)).size(), text.size() - trim_start(text.substr(at)).size());
    }
  }
  return std::nullopt;
}

List split_text(std::string_view text, const Value& separator, int64_t most_cuts, bool from_end) {
  const bool on_spaces = separator.is_nothing();
  if (on_spaces) text = from_end ? trim_end(text) : trim_start(text);
  List parts;
  while (std::ssize(parts) != most_cuts) {
    const auto cut = find_separator(text, separator, from_end);
    if (!cut) break;
    parts.emplace_back(from_end ? text.substr(cut->second) : text.substr(0, cut->first));
    text = from_end ? text.substr(0, cut->first) : text.substr(cut->second);
    spend(1);
    check_size(parts.size() * sizeof(Value));
  }
  if (!on_spaces || !text.empty()) parts.emplace_back(text);
  if (from_end) std::ranges::reverse(parts);
  return parts;
}

template <bool kFromEnd>
Value split_method(const Value& self, const Arguments& arguments) {
  const int64_t most_cuts = arguments.get(1, "maxsplit", int64_t{-1}).integer();
  return split_text(self.string(), arguments.get(0, "sep"), most_cuts, kFromEnd);
}

Value split_lines(const Value& self, const Arguments& arguments) {
  const bool keeps_ends = arguments.get(0, "keepends").truth();
  List lines;
  for (std::string_view rest = self.string(); !rest.empty();) {
    const size_t end = std::min(rest.find_first_of("\r\n"), rest.size());
    const size_t next = std::min(end + (rest.substr(end).starts_with("\r\n") ? 2 : 1), rest.size());
    lines.emplace_back(rest.substr(0, keeps_ends ? next : end));
    rest.remove_prefix(next);
    spend(1);
    check_size(lines.size() * sizeof(Value));
  }
  return lines;
}

Value join_method(const Value& self, const Arguments& arguments) {
  std::string text;
  const List items = arguments.get(0, "iterable").elements();
  for (const Value& item : items) {
    if (&item != items.data()) text += self.string();
    text += item.string();
    check_size(text.size());
  }
  return text;
}

Value replace_method(const Value& self, const Arguments& arguments) {
  const int64_t most = arguments.get(2, "count", int64_t{-1}).integer();
  return join_method(arguments.get(1, "new"), {{split_text(self.string(), arguments.get(0, "old"), most, false)}});
}

template <bool kStart>
Value affix_method(const Value& self, const Arguments& arguments) {
  const Value affixes = arguments.get(0, "prefix");
  return std::ranges::any_of(affixes.is_list() ? affixes.list() : List{affixes}, [&](const Value& affix) {
    return kStart ? self.string().starts_with(affix.string()) : self.string().ends_with(affix.string());
  });
}

template <bool kStart>
Value remove_affix(const Value& self, const Arguments& arguments) {
  if (!affix_method<kStart>(self, arguments).truth()) return self;
  const size_t size = arguments.get(0, "prefix").string().size();
  return self.string().substr(kStart ? size : 0, self.string().size() - size);
}

template <bool kLast>
Value find_method_of_text(const Value& self, const Arguments& arguments) {
  const Value wanted = arguments.get(0, "sub");
  const size_t at = kLast ? self.string().rfind(wanted.string()) : self.string().find(wanted.string());
  return at == kNowhere ? int64_t{-1} : Value(self.string().substr(0, at)).length();
}

enum class Casing { kLower, kUpper, kSentence, kTitle };

template <Casing kCasing>
Value case_method(const Value& self, const Arguments& /*arguments*/) {
  std::string text;
  bool in_word = false;
  for (std::string_view rest = self.string(); !rest.empty();) {
    const Utf8Character character = first_character(rest);
    const auto code = static_cast<utf8proc_int32_t>(character.code);
    const bool upper = kCasing == Casing::kUpper || (kCasing == Casing::kSentence && text.empty()) ||
                       (kCasing == Casing::kTitle && !in_word);
    if (character.valid) {
      append_utf8(text, upper ? utf8proc_toupper(code) : utf8proc_tolower(code));
    } else {
      text += rest.substr(0, character.size_bytes);
    }
    in_word = utf8proc_toupper(code) != utf8proc_tolower(code);
    rest.remove_prefix(character.size_bytes);
  }
  return text;
}

// Fields are {}, {0} or {name}, with no format after them.
Value format_method(const Value& self, const Arguments& arguments) {
  const std::string& format = self.string();
  std::string text;
  size_t next = 0;
  for (size_t at = 0; at < format.size(); ++at) {
    if ((format[at] == '{' || format[at] == '}') && format[at + 1] == format[at]) {
      text += format[at++];
    } else if (const size_t end = format[at] == '{' ? format.find('}', at) : kNowhere; end != kNowhere) {
      const std::string_view field = std::string_view(format).substr(at + 1, end - at - 1);
      size_t index = field.empty() ? next++ : kNowhere;
      if (field.find_first_not_of("0123456789") == kNowhere) std::from_chars(field.begin(), field.end(), index);
      const Value value = arguments.get(index, field);
      if (!value.is_defined()) fail("format has no value for the field {{{}}}", field);
      text += value.text();
      check_size(text.size());
      at = end;
    } else {
      text += format[at];
    }
  }
  return text;
}

const MethodTable& string_methods() {
  static const MethodTable table = {
      {"capitalize", case_method<Casing::kSentence>},
      {"count",
       [](const Value& self, const Arguments& arguments) -> Value {
         return std::ssize(split_text(self.string(), arguments.get(0, "sub").string(), -1, false)) - 1;
       }},
      {"endswith", affix_method<false>},
      {"find", find_method_of_text<false>},
      {"format", format_method},
      {"isdigit",
       [](const Value& self, const Arguments&) -> Value {
         return self.truth() && self.string().find_first_not_of("0123456789") == kNowhere;
       }},
      {"isspace",
       [](const Value& self, const Arguments&) -> Value { return self.truth() && trim(self.string()).empty(); }},
      {"join", join_method},
      {"lower", case_method<Casing::kLower>},
      {"lstrip", strip_method<true, false>},
      {"removeprefix", remove_affix<true>},
      {"removesuffix", remove_affix<false>},
      {"replace", replace_method},
      {"rfind", find_method_of_text<true>},
      {"rsplit", split_method<true>},
      {"rstrip", strip_method<false, true>},
      {"split", split_method<false>},
      {"splitlines", split_lines},
      {"startswith", affix_method<true>},
      {"strip", strip_method<true, true>},
      {"title", case_method<Casing::kTitle>},
      {"upper", case_method<Casing::kUpper>},
  };
  return table;
}

const MethodTable& list_methods() {
  static const MethodTable table = {
      {"count",
       [](const Value& self, const Arguments& arguments) -> Value {
         return std::ranges::count(self.list(), arguments.get(0, "value"));
       }},
      {"index",
       [](const Value& self, const Arguments& arguments) -> Value {
         const auto found = std::ranges::find(self.list(), arguments.get(0, "value"));
         if (found == self.list().end()) fail("{} is not in the list", arguments.get(0, "value").representation());
         return found - self.list().begin();
       }},
  };
  return table;
}

const MethodTable& dict_methods() {
  static const MethodTable table = {
      {"get",
       [](const Value& self, const Arguments& arguments) {
         const Value* item = self.dict().find(arguments.get(0, "key"));
         return item != nullptr ? *item : arguments.get(1, "default", Value::none());
       }},
      {"items",
       [](const Value& self, const Arguments&) -> Value {
         List pairs;
         for (const auto& [key, value] : self.dict().items()) pairs.emplace_back(List{key, value}, Value::Kind::kTuple);
         return pairs;
       }},
      {"keys", [](const Value& self, const Arguments&) -> Value { return self.elements(); }},
      {"values",
       [](const Value& self, const Arguments&) -> Value {
         List values;
         for (const auto& item : self.dict().items()) values.push_back(item.second);
         return values;
       }},
  };
  return table;
}

Value range_function(const Arguments& arguments) {
  const bool has_start = arguments.positional.size() > 1;
  const int64_t stop = arguments.get(has_start ? 1 : 0, "stop").integer();
  const int64_t step = arguments.get(2, "step", int64_t{1}).integer();
  if (step == 0) fail("a range's step cannot be zero");
  List items;
  for (__int128_t i = has_start ? arguments.positional[0].integer() : 0; step > 0 ? i < stop : i > stop; i += step) {
    if (std::ssize(items) == kMostRangeItems) fail("a range has more than {} items", kMostRangeItems);
    items.emplace_back(static_cast<int64_t>(i));
  }
  return items;
}

Value formatted_now(const Arguments& arguments) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 256> text{};
  const size_t size = std::strftime(text.data(), text.size(), arguments.get(0, "format").string().c_str(), &local);
  return std::string(text.data(), size);
}

}  // namespace

std::optional<Value> find_method(const Value& object, std::string_view name) {
  if (!object.is_string() && !object.is_list() && !object.is(Value::Kind::kDict)) return std::nullopt;
  const MethodTable& table =
      object.is_string() ? string_methods() : (object.is_list() ? list_methods() : dict_methods());
  const auto found = table.find(name);
  if (found == table.end()) return std::nullopt;
  const auto call = [object, method = found->second](const Arguments& arguments) {
    if (object.is_string()) spend_on_bytes(object.size_bytes());
    return method(object, arguments);
  };
  return Value::method(call, object);
}

Dict dict_of(const Arguments& arguments) {
  Dict members;
  const Value start = arguments.get(0, "");
  for (const Value& item : start.elements()) {
    if (start.is_list()) {
      members.set(get_item(item, int64_t{0}), get_item(item, int64_t{1}));
    } else {
      members.set(item, get_item(start, item));
    }
  }
  for (const auto& [name, value] : arguments.named.items()) members.set(name, value);
  return members;
}

const Dict& global_functions() {
  static const Dict functions = {
      {"dict", Value::function(dict_of)},
      {"raise_exception",
       Value::function([](const Arguments& arguments) -> Value { throw Error(arguments.get(0, "message").text()); })},
      {"range", Value::function(range_function)},
      {"strftime_now", Value::function(formatted_now)},
  };
  return functions;
}

}  // namespace lockstep::jinja
