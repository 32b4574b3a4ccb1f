// The lines of OpenAI's batch format.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "server/http/exchange.h"

namespace lockstep {

struct BatchLine {
  size_t number = 0;
  std::string text;
  std::string id;         // of its record; it follows from the text
  std::string custom_id;  // empty if it has none, or if another line has it
  std::string digest;     // of its request, however that is spaced and escaped
  std::string problem;    // why it is not a request; empty if it is one
  bool is_text = true;    // it is UTF-8

  // Only if there is no problem.
  [[nodiscard]] HttpRequest request() const;
};

// Those that are not blank. The path "-" is standard input.
std::vector<BatchLine> read_batch_lines(const std::string& path);

}  // namespace lockstep
