// Keys as operators write them. Each function throws an Error that names the source, and never the key.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

// Less the white space around it. A blank one is refused, since it is nearly always a variable that was not set.
std::string read_api_key(std::string_view text, std::string_view source);

// One key a line. A comment runs from a # that starts a word to the end of its line.
std::vector<std::string> read_api_key_lines(std::string_view text, std::string_view path);

}  // namespace lockstep
