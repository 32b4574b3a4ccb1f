// Grammars in XGrammar's EBNF for patterns, strings and JSON values. These throw an Error for what they cannot enforce.
#pragma once

#include <string>
#include <string_view>

#include "text/grammar/grammar_schema.h"

namespace lockstep::grammar {

// A whole answer that matches `pattern`.
std::string regex_rules(std::string_view pattern);

// A value of a plain schema, as JSON on one line with a space after each comma and colon.
std::string json_rules(const Json& schema);

// A string of a plain schema as it stands between XML parameter tags, with no quotes or escapes, and the newline
// after it.
std::string raw_string_rules(const Json& schema);

// XGrammar's own translation, which `json_rules` corrects.
std::string xgrammar_json_rules(const std::string& schema);

}  // namespace lockstep::grammar
