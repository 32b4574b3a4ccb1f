#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace lockstep::jinja {

struct Lexeme {
  enum class Kind {
    kData,    // text outside tags, with whitespace control applied
    kSymbol,  // a name, an operator, or one of {{ }} {% %}
    kString,  // its escapes are undone
    kNumber,
    kEnd,
  };
  Kind kind = Kind::kEnd;
  std::string text;
  int line = 1;
};

// As Jinja reads a template with trim_blocks and lstrip_blocks on. The last lexeme is kEnd.
std::vector<Lexeme> read_lexemes(std::string_view source);

bool is_name_start(char byte);

}  // namespace lockstep::jinja
