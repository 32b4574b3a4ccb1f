#pragma once

#include <string_view>

#include "text/grammar/automata/language.h"

namespace lockstep::grammar {

struct Format {
  LanguagePtr language;
  int longest = kUnbounded;
  // Whether what it leaves out is invalid. Some formats are served only in the part that every reader accepts.
  bool is_complete = false;
};

// Null for a format that is only an annotation.
const Format* find_format(std::string_view name);

}  // namespace lockstep::grammar
