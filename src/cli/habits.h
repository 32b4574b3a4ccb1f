// What people type who come from other servers, and what to type here.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

// What to add to the error for a flag or a command that is not among `known`. Empty if nothing comes near.
std::string advice_on(std::string_view word, const std::vector<std::string>& known);

// The same advice, as the table of docs/switching.md.
std::string habits_table();

}  // namespace lockstep
