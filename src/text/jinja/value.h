// The values of a template, which behave as Python's do. All are immutable but a namespace, so copies are cheap.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::jinja {

// No value, and no template's output, may be larger or more deeply nested.
inline constexpr size_t kMostValueBytes = size_t{256} << 20;
inline constexpr int kMostValueDepth = 128;

void check_size(size_t size_bytes);

class Value;
struct Arguments;
using List = std::vector<Value>;
using Function = std::function<Value(const Arguments&)>;

// Keeps the order of insertion.
class Dict {
 public:
  Dict() = default;
  Dict(std::initializer_list<std::pair<Value, Value>> items);

  void set(Value key, Value value);
  [[nodiscard]] const Value* find(const Value& key) const;
  [[nodiscard]] const Value* find_text(std::string_view key) const;
  [[nodiscard]] const std::vector<std::pair<Value, Value>>& items() const { return items_; }

 private:
  std::vector<std::pair<Value, Value>> items_;
  std::map<std::string_view, size_t> text_keys_;  // they point into the items' shared strings
};

class Value {
 public:
  enum class Kind {
    kUndefined,
    kNone,
    kBoolean,
    kInteger,
    kReal,
    kString,
    kList,
    kTuple,
    kDict,
    kNamespace,
    kFunction
  };

  Value() = default;
  Value(bool value) : kind_(Kind::kBoolean), integer_(value ? 1 : 0) {}
  Value(int64_t value) : kind_(Kind::kInteger), integer_(value) {}
  Value(double value) : kind_(Kind::kReal), real_(value) {}
  Value(std::string text);
  Value(std::string_view text) : Value(std::string(text)) {}
  Value(const char* text) : Value(std::string(text)) {}
  Value(List items, Kind kind = Kind::kList);
  Value(Dict items, Kind kind = Kind::kDict);

  static Value undefined(std::string name);
  static Value none();
  static Value function(Function function);
  // A function that keeps `object`, which counts towards its size and depth.
  static Value method(Function function, const Value& object);
  // A number that prints as it was written.
  static Value spelled(double value, std::string spelling);

  [[nodiscard]] Kind kind() const { return kind_; }
  [[nodiscard]] bool is(Kind kind) const { return kind_ == kind; }
  [[nodiscard]] bool is_defined() const { return !is(Kind::kUndefined); }
  [[nodiscard]] bool is_nothing() const { return !is_defined() || is(Kind::kNone); }
  [[nodiscard]] bool is_integral() const { return is(Kind::kBoolean) || is(Kind::kInteger); }
  [[nodiscard]] bool is_number() const { return is_integral() || is(Kind::kReal); }
  [[nodiscard]] bool is_string() const { return is(Kind::kString); }
  [[nodiscard]] bool is_list() const { return is(Kind::kList) || is(Kind::kTuple); }

  // Each throws an Error if the value is of another kind.
  [[nodiscard]] int64_t integer() const;
  [[nodiscard]] double real() const;
  [[nodiscard]] const std::string& string() const;
  [[nodiscard]] const List& list() const;
  [[nodiscard]] const Dict& dict() const;  // of a namespace too
  [[nodiscard]] Dict& namespace_members() const;
  [[nodiscard]] Value call(const Arguments& arguments) const;
  [[noreturn]] void fail_as(std::string_view expected) const;

  void clear_if_namespace() const;

  [[nodiscard]] bool truth() const;
  [[nodiscard]] std::string text() const;            // str()
  [[nodiscard]] std::string representation() const;  // repr()
  [[nodiscard]] int64_t length() const;
  // What a loop goes over: items, keys or characters.
  [[nodiscard]] List elements() const;
  // Roughly what the value takes with nothing shared.
  [[nodiscard]] size_t size_bytes() const { return size_bytes_; }

  bool operator==(const Value& other) const;

 private:
  void include(const Value& part);
  template <typename T>
  [[nodiscard]] T& held() const {
    return *static_cast<T*>(held_.get());
  }

  Kind kind_ = Kind::kUndefined;
  int depth_ = 0;
  size_t size_bytes_ = sizeof(Value);
  int64_t integer_ = 0;
  double real_ = 0;
  std::shared_ptr<void> held_;  // by kind; an undefined value's name, and a real's spelling, if they have one
};

struct Arguments {
  List positional;
  Dict named;

  // The argument at `index`, else the one called `name`, else `fallback`.
  [[nodiscard]] Value get(size_t index, std::string_view name, const Value& fallback = {}) const;
};

}  // namespace lockstep::jinja
