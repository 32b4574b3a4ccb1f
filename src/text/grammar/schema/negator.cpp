#include "text/grammar/schema/negator.h"

namespace lockstep::grammar {

class Negator::Ways {
 public:
  Ways(Negator& negator, const Subschema& source) : negator_(negator), source_(source) {}

  Subschemas write() {
    if (source_.types != kAnyType) way(kAnyType & ~source_.types);
    if (source_.values) way().other_values = &*source_.values;
    if (!source_.refusal.empty()) way().refusal = source_.refusal;
    fail_combinations();
    for (const NumberBound& bound : source_.bounds) {
      way(kNumber).bounds = {{bound.value, !bound.is_lower, !bound.is_exclusive}};
    }
    if (source_.step) way(kNumber).other_step = source_.step;
    fail_count(kString, &Subschema::length);
    for (const Pattern* pattern : source_.patterns) way(kString).other_pattern = pattern;
    fail_array();
    fail_object();
    for (Subschema* each : ways_) each->settle();
    return {ways_.begin(), ways_.end()};
  }

 private:
  Subschema& helper(unsigned types) {
    Subschema& made = negator_.schema_.add(source_.path, negator_.effort_);
    made.types = types;
    made.settle();
    return made;
  }

  Subschema& way(unsigned types = kAnyType) { return *ways_.emplace_back(&helper(types)); }

  static bool can_fail(const Subschema* rule) { return rule != nullptr && rule->certain != kAnyType; }

  void refuse(unsigned types, std::string_view keyword) {
    way(types).refusal =
        negator_.schema_.refusal(keyword, source_, "a value would have to break it, under `not`, `if` or `oneOf`");
  }

  void fail_count(unsigned types, Count Subschema::*member) {
    const Count count = source_.*member;
    if (count.least > 0) way(types).*member = {0, count.least - 1};
    if (count.most != kUnbounded) way(types).*member = {count.most + 1};
  }

  void fail_all(const Subschemas& options) {
    Subschema& none = way();
    for (const Subschema* option : options) none.all_of.push_back(negator_.negation(*option));
  }

  void fail_combinations() {
    for (const Subschema* part : source_.all_of) way().negated = part;
    if (source_.negated != nullptr) way().all_of = {source_.negated};
    if (source_.any_of) fail_all(*source_.any_of);
    if (!source_.one_of) return;
    const Subschemas& options = *source_.one_of;
    fail_all(options);
    for (auto first = options.begin(); first != options.end(); ++first) {
      Subschema& two = way();
      two.all_of = {*first};
      two.any_of.emplace(first + 1, options.end());
      negator_.effort_.spend(2 * options.size());
    }
  }

  void fail_array() {
    fail_count(kArray, &Subschema::item_count);
    for (size_t index = 0; index < source_.prefix.size(); ++index) {
      if (!can_fail(source_.prefix[index])) continue;
      negator_.effort_.spend(2 * index);
      Subschema& wrong = way(kArray);
      wrong.item_count.least = static_cast<int>(index) + 1;
      wrong.prefix.assign(index, &helper(kAnyType));
      wrong.prefix.push_back(negator_.negation(*source_.prefix[index]));
    }
    if (can_fail(source_.items)) {
      if (source_.items->possible == 0) {
        way(kArray).item_count.least = static_cast<int>(source_.prefix.size()) + 1;
      } else if (source_.prefix.empty()) {
        way(kArray).contains = negator_.negation(*source_.items);
      } else {
        refuse(kArray, "items");
      }
    }
    if (source_.contains != nullptr) {
      const size_t first = ways_.size();
      fail_count(kArray, &Subschema::contained);
      for (size_t index = first; index < ways_.size(); ++index) ways_[index]->contains = source_.contains;
    }
    if (source_.unique) refuse(kArray, "uniqueItems");
    if (can_fail(source_.unevaluated_items)) refuse(kArray, "unevaluatedItems");
  }

  void fail_object() {
    fail_count(kObject, &Subschema::property_count);
    for (const std::string& name : source_.required) way(kObject).properties[name] = &helper(0);
    for (const auto& [name, rule] : source_.properties) {
      if (!can_fail(rule)) continue;
      Subschema& wrong = way(kObject);
      wrong.required = {name};
      wrong.properties[name] = negator_.negation(*rule);
    }
    if (!source_.pattern_properties.empty()) refuse(kObject, "patternProperties");
    if (can_fail(source_.names)) refuse(kObject, "propertyNames");
    if (can_fail(source_.unevaluated_properties)) refuse(kObject, "unevaluatedProperties");
    if (can_fail(source_.additional)) refuse(kObject, "additionalProperties");
  }

  Negator& negator_;
  const Subschema& source_;
  std::vector<Subschema*> ways_;
};

const Subschema* Negator::negation(const Subschema& source) {
  if (!negations_.contains(&source)) {
    Subschema& made = schema_.add(source.path, effort_);
    made.negated = &source;
    made.settle();
    negations_[&source] = &made;
  }
  return negations_[&source];
}

const Subschemas& Negator::ways_to_fail(const Subschema& source) {
  if (!ways_.contains(&source)) ways_[&source] = Ways(*this, source).write();
  return ways_[&source];
}

}  // namespace lockstep::grammar
