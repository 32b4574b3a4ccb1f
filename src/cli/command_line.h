#pragma once

#include <string>
#include <vector>

namespace lockstep {

// Runs the subcommand that the words after the program's name ask for, and returns its status. Throws a UsageError
// for words that it does not take.
int run_command_line(const std::vector<std::string>& words);

}  // namespace lockstep
