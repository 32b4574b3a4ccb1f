#pragma once

#include <string_view>

#include "text/grammar/automata/language.h"

namespace lockstep::grammar {

// The texts of a grammar in llama.cpp's notation, from its rule `root`. Throws an Error that names what is wrong.
LanguagePtr gbnf_language(std::string_view source, Effort& effort);

}  // namespace lockstep::grammar
