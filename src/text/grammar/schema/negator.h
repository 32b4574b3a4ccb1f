#pragma once

#include <map>

#include "text/grammar/schema/schema.h"

namespace lockstep::grammar {

// Writes new subschemas for the values that others reject.
class Negator {
 public:
  Negator(Schema& schema, Effort& effort) : schema_(schema), effort_(effort) {}

  // {"not": source}.
  const Subschema* negation(const Subschema& source);
  // A value is rejected by `source` if and only if it fits one of these. One that cannot be written has a refusal.
  const Subschemas& ways_to_fail(const Subschema& source);

 private:
  class Ways;

  Schema& schema_;
  Effort& effort_;
  std::map<const Subschema*, const Subschema*> negations_;
  std::map<const Subschema*, Subschemas> ways_;
};

}  // namespace lockstep::grammar
