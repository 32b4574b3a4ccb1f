// Checks a whole value against a schema, keyword by keyword. It shares none of the reasoning that builds a grammar.
#pragma once

#include <deque>
#include <map>
#include <string>

#include "text/grammar/schema/schema.h"

namespace lockstep::grammar {

class Validator {
 public:
  explicit Validator(Effort& effort) : effort_(effort) {}

  // Verdicts are kept by address, so the value must outlive the validator.
  bool fits(const Subschema& schema, const Json& value);
  bool name_fits(const Subschema& schema, const std::string& name) { return fits(schema, names_.emplace_back(name)); }
  bool matches(const Pattern& pattern, const std::string& text);

  // The keyword that failed last, and its place.
  [[nodiscard]] std::string fault() const;
  // If a verdict has rested on what cannot be enforced, its refusal.
  [[nodiscard]] const std::string& doubt() const { return doubt_; }

 private:
  // Each gives the keyword that fails, or null.
  const char* broken(const Subschema& schema, const Json& value);
  const char* broken_combination(const Subschema& schema, const Json& value);
  const char* broken_string(const Subschema& schema, const std::string& text);
  const char* broken_array(const Subschema& schema, const Json& array);
  const char* broken_object(const Subschema& schema, const Json& object);

  // Whether `test` holds for a subschema that applies to the same value, and that the value fits.
  template <typename Test>
  bool any_below(const Subschema& schema, const Json& value, const Test& test);

  Effort& effort_;
  std::map<std::pair<const Subschema*, const Json*>, bool> verdicts_;
  std::deque<Json> names_;
  int depth_ = 0;
  const char* fault_keyword_ = "";
  const Subschema* fault_place_ = nullptr;
  std::string doubt_;
};

}  // namespace lockstep::grammar
