// The rules for strings, numbers and listed values. These throw an Error for what cannot be enforced.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "text/grammar/program.h"
#include "text/grammar/schema/cases.h"

namespace lockstep::grammar {

struct Strings {
  LanguagePtr language;
  Count length;
};

class ScalarRules {
 public:
  ScalarRules(Program& program, const Schema& schema, Effort& effort)
      : program_(program), schema_(schema), effort_(effort) {}

  Strings strings_of(const std::vector<Term>& terms);
  // Empty where no value fits.
  std::optional<Option> string(const std::vector<Term>& terms);
  std::optional<Option> number(const std::vector<Term>& terms, unsigned types, bool is_integer);
  // Of values that are no arrays or objects.
  std::vector<Option> choices(const Values& values);

  static const LanguagePtr& inside(const Pattern& pattern);
  const LanguagePtr& outside(const Pattern& pattern, const Subschema& place);

 private:
  Program& program_;
  const Schema& schema_;
  Effort& effort_;
  std::map<const Pattern*, LanguagePtr> outsides_;
  std::map<std::tuple<uint64_t, int, int>, std::optional<Option>> strings_;
};

}  // namespace lockstep::grammar
