#pragma once

#include <array>
#include <vector>

#include "engine/drafts/miss_cost.h"

namespace lockstep {

struct Workspace;

// Straight lines between points. Past the last it goes on as over the second half of its range.
class CostCurve {
 public:
  struct Point {
    double count = 0;
    double seconds = 0;
  };

  CostCurve() = default;
  // By rising count.
  CostCurve(std::initializer_list<Point> points) : points_(points) {}
  void add(Point point) { points_.push_back(point); }

  [[nodiscard]] double at(double count) const;

 private:
  [[nodiscard]] double between_points(double count) const;

  std::vector<Point> points_;
};

// The seconds that a round of windows takes: a curve over its rows, a part for each lane and a part for each of the
// MTP layer's passes. The curves are measured at the start, with the steps that the kernels' tiles put in them. Served
// rounds then correct a factor on each part, and so leave those steps where they are.
class RoundCost {
 public:
  struct Parts {
    CostCurve rows = {{1, 1}, {2, 2}};
    double lane = 0;
    CostCurve mtp_pass;  // by lanes
    bool has_tiles = false;
    MissCost misses;  // the other parts are without the time that these take
  };

  RoundCost() : RoundCost(Parts{}) {}
  explicit RoundCost(Parts measured);
  // Rehearses a few rounds.
  static RoundCost measure(Workspace& workspace);

  [[nodiscard]] double seconds(int lanes, double rows, int mtp_passes) const;
  // A row then costs so much that only the likeliest drafts pay, and that tiles do not matter.
  [[nodiscard]] bool fetches_experts() const { return static_cast<bool>(parts_.misses); }
  // The rows that fill the matrix kernels' tiles, from `rows` up.
  [[nodiscard]] int tiled(int rows) const;
  // `fetch_seconds` of the round went to missing experts.
  void observe(int lanes, int rows, int mtp_passes, double took_seconds, double fetch_seconds = 0);

 private:
  static constexpr int kTerms = 4;  // the first row, the other rows, the lanes, the MTP layer
  using Terms = std::array<double, kTerms>;

  [[nodiscard]] Terms terms(int lanes, double rows, int mtp_passes) const;

  Parts parts_;
  double first_row_;
  Terms factors_ = {1, 1, 1, 1};
  std::array<Terms, kTerms> doubt_{};  // the covariance of the factors' logarithms
};

}  // namespace lockstep
