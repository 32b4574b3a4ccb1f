#pragma once

#include <span>
#include <vector>

#include "base/numbers.h"

namespace lockstep {

// Finds an earlier place where a lane's context read as its end does now: what followed there is a draft.
class CopyFinder {
 public:
  struct Match {
    int source = 0;  // of the token that followed
    int length = 0;  // of the equal run before it, up to kLongestMatch; 0 for none
  };
  static constexpr int kShortestMatch = 3;
  static constexpr int kLongestMatch = 64;

  // Takes in what `tokens` has gained. `find` does so too; this lets a prompt be indexed while the device reads it.
  void index(std::span<const Token> tokens);
  Match find(std::span<const Token> tokens);

 private:
  [[nodiscard]] size_t bucket_of(std::span<const Token> tokens, int end, int run) const;

  std::vector<int> ends_;  // by the hash of a short or a long run: where its last occurrence ended
  int indexed_ = 0;
  int distance_ = 0;  // back to the last match
};

}  // namespace lockstep
