// Reads regular expressions, in the syntax that ECMAScript and Python share and with the common additions of each.
#pragma once

#include <string_view>

#include "text/grammar/automata/automaton.h"

namespace lockstep::grammar {

// The two languages disagree on some characters: é is a \w in Python alone. A reply must be valid for a reader in
// either, so what has to match is read narrowly, and what must not match is read widely.
enum class Reading { kNarrow, kWide };

// The texts that the pattern matches as a whole. Throws an Error that names what is malformed or not served.
Automaton whole_matches(std::string_view pattern, Effort& effort);
// The texts in which it matches somewhere.
Automaton searched_matches(std::string_view pattern, Reading reading, Effort& effort);

}  // namespace lockstep::grammar
