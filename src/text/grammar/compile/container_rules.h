// The rules for arrays and objects, before it is known which of their parts have values. These throw an Error for
// what cannot be enforced.
#pragma once

#include <functional>
#include <vector>

#include "text/grammar/compile/scalar_rules.h"

namespace lockstep::grammar {

struct RuleTools {
  Program& program;
  const Schema& schema;
  Negator& negator;
  ScalarRules& scalars;
  Effort& effort;
  // The node of the values that fit them all. Its options come later.
  std::function<int(Subschemas)> node_for;
};

ArrayRule array_rule(const std::vector<Term>& terms, const RuleTools& tools);
ObjectRule object_rule(const std::vector<Term>& terms, const RuleTools& tools);

}  // namespace lockstep::grammar
