// The shape of a whole reply, its answer or its tool calls, as one of XGrammar's structural tags.
#pragma once

#include <string>

#include "text/grammar/grammar.h"

namespace lockstep::grammar {

// JSON text. Throws an Error for what cannot be enforced.
std::string reply_structure(const GrammarSpec& spec);

}  // namespace lockstep::grammar
