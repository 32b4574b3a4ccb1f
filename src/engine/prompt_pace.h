#pragma once

#include <algorithm>
#include <climits>

namespace lockstep {

// How many prompt rows a pass may take while other sequences wait for their next token. It follows measured passes.
//
// With experts on the host, a pass of a few hundred rows fetches most of them, and one of thousands takes no longer.
// There prompts and live sequences take turns instead: a whole pass, and then rounds for a third of its time.
class PromptPace {
 public:
  static constexpr double kGapSeconds = 0.06;
  static constexpr int kLeastRows = 16;

  explicit PromptPace(int rows, bool takes_turns = false) : rows_(rows), takes_turns_(takes_turns) {}

  // While prompts keep coming no round of windows alone is measured, and many windows would fill the gap. Twice their
  // rows take at most twice their time.
  [[nodiscard]] int rows(int window_rows = 0) const {
    if (takes_turns_) return owed_seconds_ > 0 && window_rows > 0 ? 0 : INT_MAX;
    return std::max(rows_, 2 * window_rows);
  }

  void observe(int prompt_rows, double seconds) {
    owed_seconds_ = prompt_rows == 0 ? owed_seconds_ - seconds : seconds / 3;
    if (prompt_rows == 0) {
      decode_seconds_ += (seconds - decode_seconds_) / 4;
      return;
    }
    // Where a round of windows alone takes most of the gap, prompts still get most of the time.
    const double gap = std::max(kGapSeconds, 3 * decode_seconds_);
    // A pass has a fixed cost too, so scaling up understates what fits. A short pass says little, unless it was slow.
    if (seconds < gap && prompt_rows < rows_ / 2) return;
    const double fitting = prompt_rows * std::min(gap / seconds, 2.0);
    rows_ = std::max({static_cast<int>(fitting), rows_ / 2, kLeastRows});
  }

 private:
  int rows_;
  bool takes_turns_;
  double owed_seconds_ = 0;
  double decode_seconds_ = 0;
};

}  // namespace lockstep
