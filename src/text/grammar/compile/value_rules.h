#pragma once

#include "text/grammar/program.h"
#include "text/grammar/schema/schema.h"

namespace lockstep::grammar {

// Adds the rules for a schema's values as JSON, and returns their node. Throws an Error that names the keyword which
// cannot be enforced and its place, or says that no value fits.
int add_value_rules(Program& program, Schema& schema, Effort& effort);

}  // namespace lockstep::grammar
