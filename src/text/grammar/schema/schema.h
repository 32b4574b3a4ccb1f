// A JSON schema, read into one spelling: the drafts' differences are gone, and references, `if` and dependencies have
// become `allOf`, `anyOf` and `not`.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "text/grammar/automata/language.h"
#include "text/grammar/schema/exact_json.h"

namespace lockstep::grammar {

// A `pattern` or a `format`.
struct Pattern {
  std::string source;
  LanguagePtr language;  // null if it cannot be enforced
  std::string refusal;   // and then why
  bool is_format = false;
  bool has_complement = true;
  int longest = kUnbounded;
};

struct NumberBound {
  Decimal value;
  bool is_lower = false;
  bool is_exclusive = false;
};

struct Subschema;
using Subschemas = std::vector<const Subschema*>;
using Values = std::map<std::string, const Json*>;  // by identity

struct Subschema {
  int serial = 0;
  std::string path;
  std::string refusal;  // a whole message, if one of its keywords cannot be enforced

  unsigned types = kAnyType;
  std::optional<Values> values;
  Subschemas all_of;
  std::optional<Subschemas> any_of;
  std::optional<Subschemas> one_of;
  const Subschema* negated = nullptr;

  std::vector<NumberBound> bounds;
  std::optional<Decimal> step;

  Count length;
  std::vector<const Pattern*> patterns;

  Count item_count;
  Subschemas prefix;
  const Subschema* items = nullptr;
  const Subschema* contains = nullptr;
  Count contained{1};
  bool unique = false;
  const Subschema* unevaluated_items = nullptr;

  Count property_count;
  std::map<std::string, const Subschema*> properties;
  std::set<std::string> required;
  std::vector<std::pair<const Pattern*, const Subschema*>> pattern_properties;
  const Subschema* additional = nullptr;
  const Subschema* names = nullptr;
  const Subschema* unevaluated_properties = nullptr;

  // Only negation writes these.
  const Values* other_values = nullptr;
  const Pattern* other_pattern = nullptr;
  std::optional<Decimal> other_step;

  // Set by `settle`.
  unsigned constrained = 0;      // the types that its own keywords, other than `type` and `enum`, speak of
  unsigned possible = kAnyType;  // no value of another type fits
  unsigned certain = 0;          // every value of these types fits

  // Once those under `all_of`, `any_of`, `one_of` and `negated` are settled.
  void settle();

  // Adds what a property must fit. False if this subschema says nothing of it.
  template <typename Matches>
  bool add_rules_for(const std::string* name, Matches matches, Subschemas& rules) const {
    const size_t before = rules.size();
    if (name != nullptr && properties.contains(*name)) rules.push_back(properties.at(*name));
    for (const auto& [pattern, rule] : pattern_properties) {
      if (matches(*pattern)) rules.push_back(rule);
    }
    if (rules.size() == before && additional != nullptr) rules.push_back(additional);
    return rules.size() > before;
  }
};

class Schema {
 public:
  // `owner` names it in errors. Throws an Error if it is malformed.
  Schema(std::string_view text, std::string owner, Effort& effort);
  Schema(const Schema&) = delete;
  Schema& operator=(const Schema&) = delete;

  [[nodiscard]] const Subschema& root() const { return subschemas_.front(); }
  [[nodiscard]] const std::string& owner() const { return owner_; }
  [[nodiscard]] size_t size_bytes() const { return size_bytes_; }
  [[nodiscard]] std::string refusal(std::string_view keyword, const Subschema& at, std::string_view reason) const;

  // A new subschema that allows anything.
  Subschema& add(std::string path, Effort& effort);

 private:
  class Reader;

  std::string owner_;
  Json json_;
  std::deque<Subschema> subschemas_;
  std::map<std::string, Pattern> patterns_;
  size_t size_bytes_ = 0;
};

}  // namespace lockstep::grammar
