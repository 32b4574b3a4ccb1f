// What a body costs to read, known before any of it is parsed.
#pragma once

#include <cstddef>
#include <string_view>

namespace lockstep {

struct BodyCost {
  size_t index_bytes = 0;    // held while the request is open
  size_t reading_bytes = 0;  // needed while it becomes a prompt
};

// `most_text_bytes` bounds what is tokenized at once. Throws an ApiError for a body of too many values. One that is not
// JSON gets some cost, and is left for the parser to refuse.
BodyCost body_cost(std::string_view body, size_t most_text_bytes);

}  // namespace lockstep
