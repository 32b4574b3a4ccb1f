#pragma once

#include <cstdio>
#include <string_view>

namespace lockstep {

// Writes a model's text as it comes. A terminal would obey control characters, so there they are spelled out; a file
// or a pipe gets the text as it is. A failure to write is thrown as an Error.
class TextOutput {
 public:
  enum class Shade { kNormal, kFaint };

  explicit TextOutput(FILE* file, Shade shade = Shade::kNormal);

  // `text` is valid UTF-8.
  void write(std::string_view text);
  // Ends the line, if one has been started.
  void end_line();

 private:
  FILE* file_;
  bool terminal_;
  bool faint_;
  bool line_open_ = false;
};

}  // namespace lockstep
