#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "text/chat/conversation.h"
#include "text/reply/reply_parser.h"

namespace lockstep {

// Which JSON types a schema allows, as a set of bits.
enum JsonType : unsigned {
  kJsonString = 1,
  kJsonInteger = 2,
  kJsonFraction = 4,
  kJsonBoolean = 8,
  kJsonNull = 16,
  kJsonArray = 32,
  kJsonObject = 64,
  kJsonAny = 127,
};

// The types of each tool's parameters, through type lists, enum, const, anyOf, oneOf, allOf and $ref.
class ParameterTypes {
 public:
  explicit ParameterTypes(const std::vector<Tool>& tools);

  // kJsonAny where the schema does not say.
  [[nodiscard]] unsigned of(const std::string& tool, const std::string& parameter) const;
  [[nodiscard]] bool offers(std::string_view tool) const { return tools_.contains(std::string(tool)); }
  // Of the parameters that the tool's schema names.
  [[nodiscard]] bool has_parameter(const std::string& tool, const std::string& parameter) const;
  [[nodiscard]] bool has_parameter_starting(const std::string& tool, std::string_view start) const;

 private:
  struct Parameters {
    std::map<std::string, unsigned> named;
    unsigned others = kJsonAny;
  };
  std::map<std::string, Parameters> tools_;
};

// Turns one call's name and values into events whose pieces join to a JSON object. A value that can only be a string is
// passed on as it is written; any other is held until it is whole, and then typed.
class ArgumentWriter {
 public:
  enum class Source {
    kBare,     // between tags: nothing says what type it is
    kQuoted,   // the contents of a JSON string
    kLiteral,  // any other JSON value
  };

  // Both must outlive the writer.
  ArgumentWriter(const ParameterTypes& types, std::vector<ReplyEvent>& events) : types_(&types), events_(&events) {}

  void start_call(std::string_view name);
  void start_value(std::string_view key, Source source);
  void append(std::string_view text);
  void stream_as_string();  // for a value that has shown itself to be text, whatever its schema says
  void end_value();
  void end_call();

  [[nodiscard]] bool in_call() const { return in_call_; }
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] bool may_be_string() const { return (allowed_ & kJsonString) != 0; }  // of the open value
  [[nodiscard]] const ParameterTypes& types() const { return *types_; }

 private:
  void write(std::string text);
  [[nodiscard]] bool must_be_string() const;
  [[nodiscard]] std::string typed_value() const;

  const ParameterTypes* types_;
  std::vector<ReplyEvent>* events_;
  std::string name_;
  bool in_call_ = false;
  bool has_values_ = false;

  Source source_ = Source::kBare;
  unsigned allowed_ = kJsonAny;
  bool streaming_ = false;
  std::string held_;
};

}  // namespace lockstep
