#include "text/grammar/compile/container_rules.h"

#include <algorithm>

#include "text/grammar/schema/validator.h"

namespace lockstep::grammar {
namespace {

constexpr size_t kMostKeyPatterns = 64;

// What one item or property must fit. `add_own` adds a subschema's rules for it, and says whether there were any.
template <typename AddOwn>
Subschemas rules_for_part(const std::vector<Term>& terms, const Subschema* Subschema::*unevaluated, AddOwn add_own) {
  Subschemas rules;
  uint64_t evaluated = 0;
  for (const Term& term : terms) {
    if (add_own(*term.schema, rules)) evaluated |= term.scopes;
    if (term.schema->*unevaluated != nullptr) evaluated |= term.scopes & ~term.own_scope;
  }
  for (const Term& term : terms) {
    const Subschema* rule = term.schema->*unevaluated;
    if (rule != nullptr && (evaluated & term.own_scope) == 0) rules.push_back(rule);
  }
  return rules;
}

Subschemas rules_for_item(const std::vector<Term>& terms, size_t index) {
  return rules_for_part(terms, &Subschema::unevaluated_items, [&](const Subschema& own, Subschemas& rules) {
    const Subschema* rule = index < own.prefix.size() ? own.prefix[index] : own.items;
    if (rule != nullptr) rules.push_back(rule);
    return rule != nullptr;
  });
}

void refuse_other_values(const std::vector<Term>& terms, unsigned type, const Schema& schema) {
  for (const Term& term : terms) {
    const Values* others = term.schema->other_values;
    if (others != nullptr &&
        std::ranges::any_of(*others, [&](const auto& other) { return type_of(*other.second) == type; })) {
      throw Error(
          schema.refusal("enum", *term.schema, "a value would have to differ from an array or an object in it"));
    }
  }
}

class ObjectWriter {
 public:
  ObjectWriter(const std::vector<Term>& terms, const RuleTools& tools)
      : terms_(terms), tools_(tools), validator_(tools.effort) {}

  ObjectRule write() {
    for (const Term& term : terms_) {
      const Subschema& own = *term.schema;
      tools_.effort.spend(50 * (own.properties.size() + own.required.size()));
      rule_.count.narrow(own.property_count);
      for (const auto& [name, unused] : own.properties) names_.try_emplace(name);
      for (const std::string& name : own.required) names_[name] = true;
      if (own.names != nullptr) name_rules_.push_back(own.names);
      for (const auto& [pattern, unused] : own.pattern_properties) {
        if (std::ranges::find(patterns_, pattern) == patterns_.end()) patterns_.push_back(pattern);
        if (patterns_.size() > kMostKeyPatterns) {
          throw Error(tools_.schema.refusal("patternProperties", own, "an object has over 64 patterns"));
        }
      }
    }
    const std::vector<Strings> open_names = read_name_rules();
    for (const auto& [name, required] : names_) add_property(name, required);
    if (!validator_.doubt().empty()) throw Error(validator_.doubt());
    for (const Strings& keys : open_names) add_other_keys(keys, 0);
    return std::move(rule_);
  }

 private:
  // Listed names become properties. Returns the rest.
  std::vector<Strings> read_name_rules() {
    std::vector<Strings> open;
    for (const Case& each : cases_of(name_rules_, tools_.schema, tools_.negator, tools_.effort)) {
      if ((each.types & kString) == 0) continue;
      const Values* listed = nullptr;
      for (const Term& term : each.terms) {
        if (!term.schema->refusal.empty()) throw Error(term.schema->refusal);
        if (term.schema->values) listed = &*term.schema->values;
      }
      if (listed == nullptr) {
        open.push_back(tools_.scalars.strings_of(each.terms));
        continue;
      }
      tools_.effort.spend(50 * listed->size());
      for (const auto& [identity, value] : *listed) {
        if (value->is_string()) names_.try_emplace(value->get<std::string>());
      }
    }
    return open;
  }

  template <typename Matches>
  Subschemas rules_for(const std::string* name, Matches matches) {
    tools_.effort.spend(30 * terms_.size());
    return rules_for_part(terms_, &Subschema::unevaluated_properties, [&](const Subschema& own, Subschemas& rules) {
      return own.add_rules_for(name, matches, rules);
    });
  }

  void add_property(const std::string& name, bool required) {
    tools_.effort.spend(500 + 20 * name.size());
    Subschemas rules = rules_for(&name, [&](const Pattern& pattern) { return validator_.matches(pattern, name); });
    for (const Subschema* rule : name_rules_) {
      if (!validator_.name_fits(*rule, name)) rules = {rule, tools_.negator.negation(*rule)};  // nothing fits both
    }
    rule_.named.insert(string_identity(name));
    rule_.properties.push_back({name, tools_.node_for(std::move(rules)), required});
    rule_.required += required ? 1 : 0;
  }

  // Splits the keys by each pattern in turn.
  void add_other_keys(const Strings& keys, size_t next) {
    if (keys.language->automaton.empty()) return;
    if (next < patterns_.size()) {
      const Pattern& pattern = *patterns_[next];
      matched_.insert(&pattern);
      add_other_keys({both_languages(keys.language, ScalarRules::inside(pattern), tools_.effort), keys.length},
                     next + 1);
      matched_.erase(&pattern);
      const LanguagePtr& outside = tools_.scalars.outside(pattern, *terms_[0].schema);
      return add_other_keys({both_languages(keys.language, outside, tools_.effort), keys.length}, next + 1);
    }
    Subschemas rules = rules_for(nullptr, [&](const Pattern& pattern) { return matched_.contains(&pattern); });
    if (std::ranges::any_of(rules, [](const Subschema* rule) { return rule->possible == 0; })) return;
    const int text = tools_.program.add_keys(rule_, keys.language, keys.length, Spelling::kJson, tools_.effort);
    if (text != kNone) rule_.others.push_back({text, tools_.node_for(std::move(rules))});
  }

  const std::vector<Term>& terms_;
  const RuleTools& tools_;
  Validator validator_;
  ObjectRule rule_;
  std::map<std::string, bool> names_;  // and whether each is required
  Subschemas name_rules_;
  std::vector<const Pattern*> patterns_;
  std::set<const Pattern*> matched_;
};

}  // namespace

ArrayRule array_rule(const std::vector<Term>& terms, const RuleTools& tools) {
  refuse_other_values(terms, kArray, tools.schema);
  ArrayRule rule;
  size_t prefix_size = 0;
  const Subschema* counter = nullptr;
  for (const Term& term : terms) {
    const Subschema& own = *term.schema;
    rule.count.narrow(own.item_count);
    rule.unique = rule.unique || own.unique;
    prefix_size = std::max(prefix_size, own.prefix.size());
    if (own.contains == nullptr || own.contained == Count()) continue;
    if (counter != nullptr) throw Error(tools.schema.refusal("contains", own, "another applies to the same array"));
    counter = &own;
  }
  tools.effort.spend(500 + 10 * prefix_size * terms.size());
  for (size_t index = 0; index < prefix_size; ++index)
    rule.prefix.push_back(tools.node_for(rules_for_item(terms, index)));
  Subschemas rest = rules_for_item(terms, prefix_size);
  if (counter != nullptr) {
    if (rule.unique || prefix_size > 0) {
      throw Error(tools.schema.refusal("contains", *counter, "it stands beside `uniqueItems` or `prefixItems`"));
    }
    Subschemas matching = rest;
    matching.push_back(counter->contains);
    rule.match = tools.node_for(std::move(matching));
    rule.matches = counter->contained;
    if (rule.matches.most != kUnbounded) rest.push_back(tools.negator.negation(*counter->contains));
  }
  rule.item = tools.node_for(std::move(rest));
  return rule;
}

ObjectRule object_rule(const std::vector<Term>& terms, const RuleTools& tools) {
  refuse_other_values(terms, kObject, tools.schema);
  return ObjectWriter(terms, tools).write();
}

}  // namespace lockstep::grammar
