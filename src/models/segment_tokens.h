#pragma once

#include <span>

#include "base/numbers.h"

namespace lockstep {

// The host's view of one segment: its lane's context, from position 0 through its last row.
struct SegmentTokens {
  std::span<const Token> tokens;
  int first_row = 0;
  int rows = 0;
  std::span<const Token> drafts;  // they follow `tokens`

  [[nodiscard]] size_t size() const { return tokens.size() + drafts.size(); }
  Token operator[](size_t position) const {
    return position < tokens.size() ? tokens[position] : drafts[position - tokens.size()];
  }
};

}  // namespace lockstep
