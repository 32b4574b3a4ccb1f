#include "text/grammar/schema/cases.h"

#include <algorithm>

namespace lockstep::grammar {
namespace {

constexpr size_t kMostCases = 5000;
constexpr int kDeepestTag = 3;
constexpr int kMostChoicesInTurn = 500;

// Finds the types in which two lists of subschemas plainly share no value.
class OverlapFinder {
 public:
  explicit OverlapFinder(Effort& effort) : effort_(effort) {}

  // Of `types`, those in which some value may fit all of `terms` and all of `others`.
  unsigned overlap(unsigned types, Subschemas terms, const Subschemas& others, int depth = 0) {
    for (const Subschema* other : others) flatten(*other, terms);
    const Values* listed = nullptr;
    for (const Subschema* term : terms) {
      effort_.spend(10);
      types &= term->possible;
      if (term->values && listed != nullptr) types &= shared_types(*listed, *term->values);
      if (term->values) listed = &*term->values;
    }
    if ((types & kObject) != 0 && depth < kDeepestTag && has_impossible_property(terms, depth)) types &= ~kObject;
    return types;
  }

 private:
  void flatten(const Subschema& schema, Subschemas& terms) {
    effort_.spend(15);
    terms.push_back(&schema);
    for (const Subschema* part : schema.all_of) flatten(*part, terms);
  }

  unsigned shared_types(const Values& a, const Values& b) {
    if (a.size() > b.size()) return shared_types(b, a);
    effort_.spend(20 * a.size());
    unsigned types = 0;
    for (const auto& [identity, value] : a) types |= b.contains(identity) ? type_of(*value) : 0;
    return types;
  }

  bool has_impossible_property(const Subschemas& terms, int depth) {
    const auto is_impossible = [&](const std::string& name) {
      Subschemas rules;
      effort_.spend(20 + 15 * terms.size());
      for (const Subschema* term : terms) {
        if (term->pattern_properties.empty() || term->properties.contains(name)) {
          term->add_rules_for(
              &name, [](const Pattern&) { return false; }, rules);
        }
      }
      return overlap(kAnyType, {}, rules, depth + 1) == 0;
    };
    return std::ranges::any_of(
        terms, [&](const Subschema* term) { return std::ranges::any_of(term->required, is_impossible); });
  }

  Effort& effort_;
};

class CaseWriter {
 public:
  CaseWriter(const Schema& schema, Negator& negator, Effort& effort)
      : schema_(schema), negator_(negator), effort_(effort), finder_(effort) {}

  std::vector<Case> write(const Subschemas& schemas) {
    Partial whole;
    for (const Subschema* part : schemas) absorb(whole, *part, 0);
    branch(std::move(whole), 0);
    return std::move(cases_);
  }

 private:
  struct OpenChoice {
    Term term;
    bool only_one;
  };
  struct Partial {
    Case known;
    std::vector<OpenChoice> choices;
    Subschemas rejected;  // it must fit none of these
    uint64_t next_scope = 1;
  };

  void absorb(Partial& partial, const Subschema& part, uint64_t scopes) {
    std::vector<Term>& terms = partial.known.terms;
    effort_.spend(20 + terms.size());
    partial.known.types &= part.possible;
    if (std::ranges::any_of(terms, [&](const Term& term) { return term.schema == &part && term.scopes == scopes; }))
      return;
    Term term{&part, scopes};
    if (part.unevaluated_items != nullptr || part.unevaluated_properties != nullptr) {
      if (partial.next_scope == 0)
        throw Error(schema_.refusal("unevaluatedProperties", part, "over 64 apply to one value"));
      term.own_scope = std::exchange(partial.next_scope, partial.next_scope << 1);
      term.scopes |= term.own_scope;
    }
    terms.push_back(term);
    if (part.any_of) partial.choices.push_back({term, false});
    if (part.one_of) partial.choices.push_back({term, true});
    if (part.negated != nullptr) partial.rejected.push_back(part.negated);
    for (const Subschema* inner : part.all_of) absorb(partial, *inner, term.scopes);
  }

  unsigned overlap(const Case& known, const Subschemas& others) {
    Subschemas terms;
    for (const Term& term : known.terms) terms.push_back(term.schema);
    return finder_.overlap(known.types, std::move(terms), others);
  }

  Partial with(const Partial& partial, const Subschema& option, uint64_t scopes) {
    effort_.spend(50 + 4 * (partial.known.terms.size() + partial.choices.size()) + partial.rejected.size());
    Partial more = partial;
    absorb(more, option, scopes);
    if (more.known.types != 0) more.known.types = overlap(more.known, {});
    return more;
  }

  // Negations come last, since most are settled by what the choices bring.
  void branch(Partial partial, int depth) {
    if (partial.known.types == 0) return;
    if (cases_.size() == kMostCases || depth == kMostChoicesInTurn) {
      throw Error(
          schema_.refusal("anyOf", *partial.known.terms[0].schema,
                          fmt::format("with `oneOf`, `not`, `if` and dependencies it has over {} cases", kMostCases)));
    }
    if (!partial.choices.empty()) return choose(std::move(partial), depth);
    while (!partial.rejected.empty()) {
      const Subschema& rejected = *partial.rejected.back();
      partial.rejected.pop_back();
      const unsigned at_risk = overlap(partial.known, {&rejected});
      if (at_risk == 0) continue;
      const unsigned safe = partial.known.types & ~at_risk;
      partial.known.types = at_risk;
      for (const Subschema* way : negator_.ways_to_fail(rejected)) branch(with(partial, *way, 0), depth + 1);
      partial.known.types = safe;
      if (safe == 0) return;
    }
    cases_.push_back(std::move(partial.known));
  }

  void choose(Partial partial, int depth) {
    const OpenChoice choice = partial.choices.back();
    partial.choices.pop_back();
    const Subschemas& options = choice.only_one ? *choice.term.schema->one_of : *choice.term.schema->any_of;
    for (size_t index = 0; index < options.size(); ++index) {
      Partial chosen = with(partial, *options[index], choice.term.scopes);
      // Listed values are checked one by one against the whole schema.
      const bool is_listed =
          std::ranges::any_of(chosen.known.terms, [](const Term& term) { return term.schema->values.has_value(); });
      for (size_t other = 0; choice.only_one && !is_listed && other < options.size(); ++other) {
        if (other != index) chosen.rejected.push_back(options[other]);
      }
      effort_.spend(chosen.rejected.size());
      branch(std::move(chosen), depth + 1);
    }
  }

  const Schema& schema_;
  Negator& negator_;
  Effort& effort_;
  OverlapFinder finder_;
  std::vector<Case> cases_;
};

}  // namespace

std::vector<Case> cases_of(const Subschemas& schemas, const Schema& schema, Negator& negator, Effort& effort) {
  return CaseWriter(schema, negator, effort).write(schemas);
}

}  // namespace lockstep::grammar
