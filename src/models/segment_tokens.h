#pragma once

#include <algorithm>
#include <span>
#include <vector>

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
  // Those of its rows, after up to `history` earlier ones.
  [[nodiscard]] std::vector<Token> with_history(int history) const {
    std::vector<Token> last(std::min<size_t>(size(), rows + history));
    for (size_t at = 0; at < last.size(); ++at) last[at] = (*this)[size() - last.size() + at];
    return last;
  }
};

}  // namespace lockstep
