#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

namespace lockstep {

// How long a prompt takes to read, from the passes that were seen. A short pass costs far more a row than a wide one.
class ReadingCost {
 public:
  void observe(int rows, double seconds) {
    if (rows == 0) return;
    double& known = row_seconds_.at(std::bit_width(static_cast<unsigned>(rows)));
    // A pass may be slow for other reasons, but is never quick for them.
    known = known == 0 ? seconds / rows : std::min(seconds / rows, known * 1.25);
  }

  // By the narrowest passes that are as wide, or else the widest. Infinite before the first.
  [[nodiscard]] double seconds(int tokens) const {
    double each = HUGE_VAL;
    for (size_t width = 0; width < row_seconds_.size(); ++width) {
      if (row_seconds_.at(width) == 0) continue;
      each = row_seconds_.at(width);
      if ((static_cast<unsigned>(tokens) >> width) == 0) break;
    }
    return each * tokens;
  }

 private:
  std::array<double, 32> row_seconds_{};  // by the bits in the count of rows
};

}  // namespace lockstep
