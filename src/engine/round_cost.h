#pragma once

#include <vector>

namespace lockstep {

struct Workspace;

// The seconds that a round of windows takes: a curve over its rows, a part for each lane and a part for each of the
// head's passes. It is measured at the start and then follows the rounds that are served.
class RoundCost {
 public:
  struct Parts {
    std::vector<double> rows = {1, 2};  // at 1, 2, 4, ... rows
    double lane = 0;
    double head_pass_alone = 0;
    double head_pass_full = 0;  // with every lane in it
    int lanes = 1;
  };

  RoundCost() : RoundCost(Parts{}) {}
  explicit RoundCost(const Parts& measured) : measured_(measured), parts_(measured) {}
  // Rehearses a few rounds.
  static RoundCost measure(Workspace& workspace);

  [[nodiscard]] double seconds(int lanes, double rows, int head_passes) const;
  void observe(int lanes, int rows, int head_passes, double took_seconds);

 private:
  Parts measured_;
  Parts parts_;
  double scale_ = 1;
};

}  // namespace lockstep
