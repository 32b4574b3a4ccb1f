#include "engine/round_cost.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "engine/rehearsal.h"

namespace lockstep {
namespace {

// Calls `term(part, weight)` for each part of a round's cost. Past its last point the curve runs straight on.
template <typename Parts, typename Term>
void for_each_cost_term(Parts& parts, int lanes, double rows, int head_passes, const Term& term) {
  const int last = static_cast<int>(parts.rows.size()) - 1;
  const int point = std::clamp(static_cast<int>(std::bit_width(static_cast<unsigned>(rows))) - 1, 0, last - 1);
  const double beyond = rows / (1 << point) - 1;
  term(parts.rows[point], 1 - beyond);
  term(parts.rows[point + 1], beyond);
  term(parts.lane, lanes);
  const double fullness = (lanes - 1.0) / std::max(parts.lanes - 1, 1);
  term(parts.head_pass_alone, head_passes * (1 - fullness));
  term(parts.head_pass_full, head_passes * fullness);
}

}  // namespace

RoundCost RoundCost::measure(Workspace& workspace) {
  constexpr int kPasses = 2;
  constexpr int kWindowRows = 4;
  constexpr double kLongRoundSeconds = 0.15;  // a slow machine measures no wider round than the first that takes this
  const RoundLimits& limits = workspace.round->limits();
  const int room = workspace.plan.context - kMaxDrafts - 1 - kPasses;
  if (room < 1) return {};
  Rehearsal rehearsal(workspace, limits.lanes, std::min(room, workspace.on_host ? 16 : 1024), false);
  const auto time = [&](int lanes, int rows, int depth) {
    double least = HUGE_VAL;
    for (int run = 0; run < (least < kLongRoundSeconds / 4 ? 3 : 2); ++run) {
      least = std::min(least, rehearsal.time({lanes, rows, depth}));
    }
    return least;
  };
  const auto lanes_at = [&](int rows) { return std::clamp(rows / kWindowRows, 1, limits.lanes); };

  Parts parts{.rows = {}};
  for (int rows = 1; rows - lanes_at(rows) <= limits.draft_rows; rows *= 2) {
    parts.rows.push_back(time(lanes_at(rows), rows, 0));
    if (rows > 1 && parts.rows.back() > kLongRoundSeconds) break;
  }
  const int point = std::min<int>(std::bit_width(static_cast<unsigned>(limits.lanes)), std::ssize(parts.rows)) - 1;
  parts.lanes = 1 << point;
  const double plain = parts.lanes > 1 ? time(parts.lanes, parts.lanes, 0) : parts.rows[0];
  if (workspace.model.info().has_head) {
    const auto head_pass = [&](int lanes, double without) {
      return std::max((time(lanes, lanes, kPasses) - without) / kPasses, without / 100);
    };
    parts.head_pass_alone = head_pass(1, parts.rows[0]);
    parts.head_pass_full = std::max(head_pass(parts.lanes, plain), parts.head_pass_alone);
  }
  const double lane = (plain - parts.rows[point]) / std::max(parts.lanes - lanes_at(parts.lanes), 1);
  parts.lane = std::clamp(lane, 0.0, parts.rows[0] / 4);
  for (int index = 0; index < std::ssize(parts.rows); ++index) {
    parts.rows[index] -= parts.lane * lanes_at(1 << index);
    if (index > 0) parts.rows[index] = std::max(parts.rows[index], parts.rows[index - 1] * 1.02);
  }
  return RoundCost(parts);
}

double RoundCost::seconds(int lanes, double rows, int head_passes) const {
  double total = 0;
  for_each_cost_term(parts_, lanes, rows, head_passes, [&](double part, double weight) { total += part * weight; });
  // Served rounds may have bent the curve's end down, and it must not run on to nothing.
  return scale_ * std::max(total, parts_.rows[0] * 0.9);
}

// What slows all rounds alike goes quickly into the scale, and the rest slowly into the parts that were used. Parts
// drift back to what was measured, so that one that was made to look dear, and is then avoided, does not stay so.
void RoundCost::observe(int lanes, int rows, int head_passes, double took_seconds) {
  constexpr double kScaleRate = 0.2;
  constexpr double kPartRate = 0.05;
  constexpr double kReturnRate = 0.0005;
  const double expected = seconds(lanes, rows, head_passes);
  const double error = std::clamp(took_seconds / expected - 1, -0.25, 0.25);
  for_each_cost_term(parts_, lanes, rows, head_passes, [&](double& part, double weight) {
    part *= 1 + kPartRate * error * std::clamp(scale_ * part * weight / expected, -1.0, 1.0);
  });
  scale_ *= 1 + kScaleRate * error;

  const auto drift = [](double& part, double measured) { part += kReturnRate * (measured - part); };
  for (size_t index = 0; index < parts_.rows.size(); ++index) drift(parts_.rows[index], measured_.rows[index]);
  drift(parts_.lane, measured_.lane);
  drift(parts_.head_pass_alone, measured_.head_pass_alone);
  drift(parts_.head_pass_full, measured_.head_pass_full);
}

}  // namespace lockstep
