#include "text/grammar/schema/validator.h"

#include <algorithm>

namespace lockstep::grammar {
namespace {

constexpr int kDeepestCheck = 3000;
// A part of the value has failed, and has noted its own keyword.
constexpr const char* kInPart = "";

const char* broken_number(const Subschema& schema, const Decimal& number) {
  for (const NumberBound& bound : schema.bounds) {
    const bool beyond = bound.is_lower ? number < bound.value : number > bound.value;
    if (beyond || (bound.is_exclusive && number == bound.value)) return bound.is_lower ? "minimum" : "maximum";
  }
  return schema.step && !number.is_multiple_of(*schema.step) ? "multipleOf" : nullptr;
}

}  // namespace

bool Validator::fits(const Subschema& schema, const Json& value) {
  effort_.spend(30);
  const bool branches = !schema.all_of.empty() || schema.any_of || schema.one_of || schema.negated != nullptr;
  if (const auto known = branches ? verdicts_.find({&schema, &value}) : verdicts_.end(); known != verdicts_.end()) {
    return known->second;
  }
  if (++depth_ > kDeepestCheck) throw TooMuchWork("the value nests too deeply");
  const char* keyword = broken(schema, value);
  --depth_;
  if (keyword != nullptr && *keyword != 0) {
    fault_keyword_ = keyword;
    fault_place_ = &schema;
  }
  if (branches && value.is_structured()) verdicts_[{&schema, &value}] = keyword == nullptr;
  return keyword == nullptr;
}

bool Validator::matches(const Pattern& pattern, const std::string& text) {
  if (!pattern.language) doubt_ = pattern.refusal;
  return pattern.language && std::cmp_less_equal(text.size(), pattern.longest) &&
         pattern.language->contains(text, effort_);
}

std::string Validator::fault() const { return fmt::format("`{}` at {}", fault_keyword_, fault_place_->path); }

const char* Validator::broken(const Subschema& schema, const Json& value) {
  const unsigned type = type_of(value);
  if ((schema.types & type) == 0) return "type";
  if (schema.values && ((schema.possible & type) == 0 || !schema.values->contains(identity_of(value)))) return "enum";
  if (!schema.refusal.empty()) {
    doubt_ = schema.refusal;
    return "$dynamicRef";
  }
  if (const char* keyword = broken_combination(schema, value)) return keyword;
  if ((type & schema.constrained) == 0) return nullptr;
  if (type == kString) return broken_string(schema, value.get_ref<const std::string&>());
  if (type == kArray) return broken_array(schema, value);
  return type == kObject ? broken_object(schema, value) : broken_number(schema, decimal_of(value));
}

const char* Validator::broken_combination(const Subschema& schema, const Json& value) {
  const auto value_fits = [&](const Subschema* part) { return fits(*part, value); };
  if (!std::ranges::all_of(schema.all_of, value_fits)) return kInPart;
  if (schema.any_of && std::ranges::none_of(*schema.any_of, value_fits)) return "anyOf";
  if (schema.one_of && std::ranges::count_if(*schema.one_of, value_fits) != 1) return "oneOf";
  return schema.negated != nullptr && value_fits(schema.negated) ? "not" : nullptr;
}

const char* Validator::broken_string(const Subschema& schema, const std::string& text) {
  effort_.spend(2 * text.size());
  const size_t length = code_points(text).size();
  if (!schema.length.holds(length)) return std::cmp_less(length, schema.length.least) ? "minLength" : "maxLength";
  for (const Pattern* pattern : schema.patterns) {
    if (!matches(*pattern, text)) return pattern->is_format ? "format" : "pattern";
  }
  return nullptr;
}

template <typename Test>
bool Validator::any_below(const Subschema& schema, const Json& value, const Test& test) {
  const auto holds = [&](const Subschema* part) {
    return fits(*part, value) && (test(*part) || any_below(*part, value, test));
  };
  return std::ranges::any_of(schema.all_of, holds) || (schema.any_of && std::ranges::any_of(*schema.any_of, holds)) ||
         (schema.one_of && std::ranges::any_of(*schema.one_of, holds));
}

const char* Validator::broken_array(const Subschema& schema, const Json& array) {
  if (!schema.item_count.holds(array.size())) {
    return std::cmp_less(array.size(), schema.item_count.least) ? "minItems" : "maxItems";
  }
  std::set<std::string> seen;
  size_t contained = 0;
  for (size_t index = 0; index < array.size(); ++index) {
    const Json& item = array[index];
    const Subschema* rule = index < schema.prefix.size() ? schema.prefix[index] : schema.items;
    const bool is_contained = schema.contains != nullptr && fits(*schema.contains, item);
    const auto evaluates = [&](const Subschema& part) {
      return index < part.prefix.size() || part.items != nullptr || part.unevaluated_items != nullptr ||
             (part.contains != nullptr && fits(*part.contains, item));
    };
    if (rule == nullptr && schema.unevaluated_items != nullptr && !is_contained &&
        !any_below(schema, array, evaluates)) {
      rule = schema.unevaluated_items;
    }
    if (rule != nullptr && !fits(*rule, item)) return kInPart;
    if (schema.unique && !seen.insert(identity_of(item)).second) return "uniqueItems";
    contained += is_contained ? 1 : 0;
  }
  return schema.contains != nullptr && !schema.contained.holds(contained) ? "contains" : nullptr;
}

const char* Validator::broken_object(const Subschema& schema, const Json& object) {
  if (!schema.property_count.holds(object.size())) {
    return std::cmp_less(object.size(), schema.property_count.least) ? "minProperties" : "maxProperties";
  }
  effort_.spend(20 * (schema.required.size() + object.size()));
  if (!std::ranges::all_of(schema.required, [&](const std::string& name) { return object.contains(name); })) {
    return "required";
  }
  for (auto member = object.begin(); member != object.end(); ++member) {
    const std::string& name = member.key();
    if (schema.names != nullptr && !name_fits(*schema.names, name)) return "propertyNames";
    const auto name_matches = [&](const Pattern& pattern) { return matches(pattern, name); };
    const auto evaluates = [&](const Subschema& part) {
      Subschemas unused;
      return part.unevaluated_properties != nullptr || part.add_rules_for(&name, name_matches, unused);
    };
    Subschemas rules;
    if (!schema.add_rules_for(&name, name_matches, rules) && schema.unevaluated_properties != nullptr &&
        !any_below(schema, object, evaluates)) {
      rules.push_back(schema.unevaluated_properties);
    }
    if (!std::ranges::all_of(rules, [&](const Subschema* rule) { return fits(*rule, *member); })) return kInPart;
  }
  return nullptr;
}

}  // namespace lockstep::grammar
