// Multiplies out `allOf`, `anyOf`, `oneOf` and `not` for one value.
#pragma once

#include <cstdint>
#include <vector>

#include "text/grammar/schema/negator.h"

namespace lockstep::grammar {

// A subschema of which only its own keywords count.
struct Term {
  const Subschema* schema;
  // Each subschema with an `unevaluated` keyword has a bit, which is set for it and for the terms that came from it.
  uint64_t scopes = 0;
  uint64_t own_scope = 0;
};

// A value fits if it has one of the types and fits every term.
struct Case {
  unsigned types = kAnyType;
  std::vector<Term> terms;
};

// The values that fit all of `schemas` are those that fit one of the cases. Throws an Error if they are too many.
std::vector<Case> cases_of(const Subschemas& schemas, const Schema& schema, Negator& negator, Effort& effort);

}  // namespace lockstep::grammar
