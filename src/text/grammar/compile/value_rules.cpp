// A node stands for a set of subschemas that one value must all fit. There are only so many such sets, which is what
// ends the work on a recursive schema.
#include "text/grammar/compile/value_rules.h"

#include <algorithm>

#include "text/grammar/compile/container_rules.h"
#include "text/grammar/compile/pruning.h"
#include "text/grammar/schema/validator.h"

namespace lockstep::grammar {
namespace {

const Values& constant_words() {
  static const Json words = Json::array({nullptr, true, false});
  static const Values values = {{"null", &words[0]}, {"true", &words[1]}, {"false", &words[2]}};
  return values;
}

class ValueWriter {
 public:
  ValueWriter(Program& program, Schema& schema, Effort& effort)
      : program_(program),
        schema_(schema),
        effort_(effort),
        first_node_(static_cast<int>(program.nodes.size())),
        negator_(schema, effort),
        scalars_(program, schema, effort),
        tools_{program,  schema, negator_,
               scalars_, effort, [this](Subschemas rules) { return node_for(std::move(rules)); }} {}

  int write() {
    node_for({&schema_.root()});
    std::vector<std::vector<DraftCase>> drafts;
    while (drafts.size() < sets_.size()) drafts.push_back(draft(sets_[drafts.size()]));
    prune(program_, first_node_, std::move(drafts), effort_);
    if (program_.nodes[first_node_].options.empty()) fail("{} cannot be enforced: no answer fits it", schema_.owner());
    return first_node_;
  }

 private:
  int node_for(Subschemas rules) {
    effort_.spend(100 + 30 * rules.size());
    std::erase_if(rules, [](const Subschema* rule) { return rule->certain == kAnyType; });
    std::ranges::sort(rules, {}, &Subschema::serial);
    rules.erase(std::ranges::unique(rules).begin(), rules.end());
    const auto [entry, added] = nodes_.try_emplace(rules);
    if (added) {
      effort_.spend(1000);
      Node node{.certain = kAnyType};
      for (const Subschema* rule : rules) node.certain &= rule->certain;
      entry->second = program_.add(std::move(node));
      sets_.push_back(std::move(rules));
    }
    return entry->second;
  }

  // Runs `write`, and keeps an Error as the case's refusal.
  template <typename Write>
  static void attempt(DraftCase& into, Write write) {
    try {
      write();
    } catch (const TooMuchWork&) {
      throw;
    } catch (const Error& error) {
      into.refusal = error.what();
    }
  }

  std::vector<DraftCase> draft(const Subschemas& rules) {
    std::vector<DraftCase> drafts;
    Values candidates;
    for (const Case& each : cases_of(rules, schema_, negator_, effort_)) {
      const auto listing =
          std::ranges::find_if(each.terms, [](const Term& term) { return term.schema->values.has_value(); });
      const bool is_listed = listing != each.terms.end();
      for (const auto& value : is_listed ? *listing->schema->values : constant_words()) {
        effort_.spend(60);
        if ((type_of(*value.second) & each.types) != 0) candidates.insert(value);
      }
      if (is_listed) continue;
      DraftCase& added = drafts.emplace_back();
      attempt(added, [&] { add_options(each, added); });
    }
    add_listed(rules, candidates, drafts);
    return drafts;
  }

  void add_listed(const Subschemas& rules, const Values& candidates, std::vector<DraftCase>& drafts) {
    Validator validator(effort_);
    Values scalars;
    std::vector<const Json*> containers;
    for (const auto& [identity, value] : candidates) {
      const Json& candidate = *value;
      if (!std::ranges::all_of(rules, [&](const Subschema* rule) { return validator.fits(*rule, candidate); }))
        continue;
      if (candidate.is_structured()) containers.push_back(value);
      if (!candidate.is_structured()) scalars.emplace(identity, value);
    }
    // Where a doubt has turned a value away, the node must not pass for one that has no values.
    if (!validator.doubt().empty()) drafts.push_back({.refusal = validator.doubt()});
    // Null and the booleans come with any subschema that names no type, and are no other option beside it.
    const bool is_typeless =
        std::ranges::any_of(drafts, [](const DraftCase& each) { return !each.refusal.empty(); }) &&
        std::ranges::all_of(scalars, [](const auto& value) { return constant_words().contains(value.first); });
    drafts.push_back({.options = scalars_.choices(scalars), .is_null = is_typeless});
    for (const Json* container : containers) {
      const Subschema& exactly = spelled_out(*container, rules[0]->path);
      add_options({exactly.types, {{&exactly}}}, drafts.emplace_back());
    }
  }

  // A subschema that only this array or object fits, with its keys in any order.
  const Subschema& spelled_out(const Json& container, const std::string& path) {
    Subschema& whole = schema_.add(path, effort_);
    whole.types = type_of(container);
    const auto size = static_cast<int>(container.size());
    (container.is_array() ? whole.item_count : whole.property_count) = {size, size};
    for (auto member = container.begin(); member != container.end(); ++member) {
      Subschema& part = schema_.add(path, effort_);
      part.values = Values{{identity_of(*member), &*member}};
      part.settle();
      if (container.is_array()) {
        whole.prefix.push_back(&part);
      } else {
        whole.properties[member.key()] = &part;
        whole.required.insert(member.key());
      }
    }
    whole.settle();
    return whole;
  }

  void add_options(const Case& each, DraftCase& into) {
    for (const Term& term : each.terms) {
      if (!term.schema->refusal.empty()) throw Error(term.schema->refusal);
      if (!term.schema->unique) continue;
      into.unique_refusal = schema_.refusal("uniqueItems", *term.schema,
                                            "its items are a tuple, or arrays or objects that cannot always grow");
    }
    for (const unsigned family : {kString, kNumber, kArray, kObject}) {
      if ((each.types & family) == 0) continue;
      if (const std::optional<Option> option = option_for(each, each.types & family)) into.options.push_back(*option);
    }
  }

  std::optional<Option> option_for(const Case& each, unsigned types) {
    std::vector<Term> terms;
    // A `number` that a negation has narrowed to whole values may still be written as 5.0 or 1e+16.
    const bool is_integer = types == kInteger && std::ranges::any_of(each.terms, [](const Term& term) {
                              return (term.schema->possible & kFraction) == 0;
                            });
    std::vector<uint64_t> key = {types, is_integer ? 1U : 0U};
    for (const Term& term : each.terms) {
      if ((term.schema->constrained & types) == 0) continue;
      terms.push_back(term);
      key.insert(key.end(), {static_cast<uint64_t>(term.schema->serial), term.scopes});
    }
    effort_.spend(100 + 20 * each.terms.size());
    if (const auto known = options_.find(key); known != options_.end()) return known->second;
    if (types == kString) return options_[key] = scalars_.string(terms);
    if (types == kArray) return options_[key] = program_.add(array_rule(terms, tools_));
    if (types == kObject) return options_[key] = program_.add(object_rule(terms, tools_));
    return options_[key] = scalars_.number(terms, types, is_integer);
  }

  Program& program_;
  Schema& schema_;
  Effort& effort_;
  int first_node_;
  Negator negator_;
  ScalarRules scalars_;
  RuleTools tools_;
  std::map<Subschemas, int> nodes_;
  std::deque<Subschemas> sets_;  // of each node
  std::map<std::vector<uint64_t>, std::optional<Option>> options_;
};

}  // namespace

int add_value_rules(Program& program, Schema& schema, Effort& effort) {
  return ValueWriter(program, schema, effort).write();
}

}  // namespace lockstep::grammar
