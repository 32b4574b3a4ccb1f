#include "text/grammar/compile/scalar_rules.h"

#include "text/grammar/automata/pattern.h"

namespace lockstep::grammar {
namespace {

constexpr int kLongestWholeOrder = 64;

void apply_bound(NumberRule& rule, const NumberBound& bound) {
  // A reader that holds doubles must not round a value onto the bound.
  const Decimal limit = bound.is_exclusive && !rule.step ? bound.value.neighbour(bound.is_lower) : bound.value;
  if (bound.is_exclusive) rule.excluded.insert(bound.value);
  if (bound.is_lower) rule.least = std::max({rule.least, limit, bound.value});
  if (!bound.is_lower) rule.most = std::min({rule.most, limit, bound.value});
}

}  // namespace

const LanguagePtr& ScalarRules::inside(const Pattern& pattern) {
  if (!pattern.language) throw Error(pattern.refusal);
  return pattern.language;
}

const LanguagePtr& ScalarRules::outside(const Pattern& pattern, const Subschema& place) {
  LanguagePtr& language = outsides_[&pattern];
  if (language) return language;
  const Automaton& narrow = inside(pattern)->automaton;
  if (!pattern.has_complement) {
    throw Error(schema_.refusal("format", place, "a value would have to break it, under `not`, `if` or `oneOf`"));
  }
  const Automaton wide = pattern.is_format ? narrow : searched_matches(pattern.source, Reading::kWide, effort_);
  return language = std::make_shared<Language>(complement(wide, effort_), effort_);
}

Strings ScalarRules::strings_of(const std::vector<Term>& terms) {
  Strings strings{any_text()};
  const auto within = [&](const LanguagePtr& other) {
    strings.language = both_languages(strings.language, other, effort_);
  };
  std::vector<std::string> others;
  for (const Term& term : terms) {
    const Subschema& own = *term.schema;
    strings.length.narrow(own.length);
    for (const Pattern* pattern : own.patterns) {
      within(inside(*pattern));
      strings.length.narrow({0, pattern->longest});
    }
    if (own.other_pattern != nullptr) within(outside(*own.other_pattern, own));
    if (own.other_values == nullptr) continue;
    for (const auto& [identity, value] : *own.other_values) {
      if (value->is_string()) others.push_back(value->get<std::string>());
    }
  }
  if (!others.empty()) within(std::make_shared<Language>(complement(automaton_of(others, effort_), effort_), effort_));
  return strings;
}

std::optional<Option> ScalarRules::string(const std::vector<Term>& terms) {
  const auto [language, length] = strings_of(terms);
  const auto [entry, added] = strings_.try_emplace({language->id, length.least, length.most});
  if (added) {
    auto rule = std::make_shared<TextRule>(language, length, effort_);
    if (!rule->empty()) entry->second = program_.add(TextUse{std::move(rule)});
  }
  return entry->second;
}

std::optional<Option> ScalarRules::number(const std::vector<Term>& terms, unsigned types, bool is_integer) {
  const Decimal one("1", 0);
  NumberRule rule{.is_integer = is_integer, .is_plain = terms.empty() && (is_integer || types == kNumber)};
  if (types == kInteger) rule.step = one;
  if (types == kFraction) {
    rule.other_steps = {one};
    rule.most = Decimal::of("4503599627370495.5");  // every larger double is whole
    rule.least = -rule.most;
  }
  for (const Term& term : terms) {
    const Subschema& own = *term.schema;
    if (own.step) rule.step = own.step->common_step(rule.step.value_or(*own.step));
    if (own.step && !rule.step)
      throw Error(schema_.refusal("multipleOf", own, "joined with another, it has too many digits"));
    if (own.other_step) rule.other_steps.push_back(*own.other_step);
    if (own.other_values == nullptr) continue;
    effort_.spend(100 * own.other_values->size());
    for (const auto& [identity, value] : *own.other_values) {
      if ((type_of(*value) & kNumber) != 0) rule.excluded.insert(decimal_of(*value));
    }
  }
  for (const Term& term : terms) {
    for (const NumberBound& bound : term.schema->bounds) apply_bound(rule, bound);
  }
  effort_.spend(1000 + 20'000 * rule.other_steps.size());
  return rule.count(1) == 0 ? std::nullopt : std::optional(program_.add(std::move(rule)));
}

std::vector<Option> ScalarRules::choices(const Values& values) {
  std::vector<Choice::Entry> words;
  std::vector<Choice::Entry> strings;
  for (const auto& [identity, value] : values) {
    effort_.spend(300 + 20 * identity.size());
    if (value->is_string()) {
      strings.push_back({code_points(value->get_ref<const std::string&>()), identity});
      continue;
    }
    const std::string written = number_text(*value);
    words.push_back({as_bytes(written), identity});
    if (type_of(*value) != kInteger || decimal_of(*value).order() > kLongestWholeOrder) continue;
    if (const std::string whole = decimal_of(*value).whole_text(); whole != written)
      words.push_back({as_bytes(whole), identity});
  }
  std::vector<Option> options;
  if (!words.empty()) options.push_back(program_.add(Choice(std::move(words), false)));
  if (!strings.empty()) options.push_back(program_.add(Choice(std::move(strings), true)));
  return options;
}

}  // namespace lockstep::grammar
