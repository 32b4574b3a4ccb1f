#include "engine/drafts/round_cost.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "engine/round/rehearsal.h"

namespace lockstep {
namespace {

constexpr double kFirstDoubt = 0.2 * 0.2;  // of each factor alone, and of all together

// A GPU's tiles end at powers of two and halfway between them, so it is timed on both sides of each of those.
int next_timed_rows(int rows, bool has_tiles) {
  if (!has_tiles) return 2 * rows;
  const int step = std::max(static_cast<int>(std::bit_floor(static_cast<unsigned>(rows))) / 2, 1);
  return rows < 8 || rows % step == 0 ? rows + 1 : round_up(rows, step);
}

}  // namespace

double CostCurve::at(double count) const {
  if (points_.size() < 2) return points_.empty() ? 0 : points_.front().seconds;
  const Point& last = points_.back();
  if (count <= last.count) return between_points(count);
  const double half = last.count / 2;
  return last.seconds + (count - last.count) * (last.seconds - between_points(half)) / half;
}

double CostCurve::between_points(double count) const {
  const auto after = std::ranges::lower_bound(points_.begin() + 1, points_.end() - 1, count, {}, &Point::count);
  const Point& before = after[-1];
  return std::lerp(before.seconds, after->seconds, (count - before.count) / (after->count - before.count));
}

RoundCost::RoundCost(Parts measured) : parts_(std::move(measured)), first_row_(parts_.rows.at(1)) {
  for (int i = 0; i < kTerms; ++i) {
    doubt_[i].fill(kFirstDoubt);
    doubt_[i][i] *= 2;
  }
}

RoundCost RoundCost::measure(Workspace& workspace) {
  constexpr int kPasses = 3;
  constexpr int kWindowRows = 4;
  constexpr double kLongRoundSeconds = 0.15;  // a slow machine measures no wider round than the first that takes this
  const RoundLimits& limits = workspace.round->limits();
  const int room = workspace.plan.context - kMaxDrafts - 1 - kPasses;
  if (room < 1) return {};
  Rehearsal rehearsal(workspace, limits.lanes, std::min(room, workspace.traits.timed_context), false);
  double gross = 0;  // the time of the last size, with its fetches
  const auto time = [&](int lanes, int rows, int depth) {
    double least = HUGE_VAL;
    double quickest = HUGE_VAL;
    for (int run = 0; run < (quickest < kLongRoundSeconds / 8 ? 3 : 2); ++run) {
      workspace.link.take_traffic();
      const double seconds = rehearsal.time({lanes, rows, depth});
      gross = quickest = std::min(quickest, seconds);
      least = std::min(least, std::max(seconds - workspace.link.seconds(workspace.link.take_traffic()), seconds / 100));
    }
    return least;
  };
  const auto lanes_at = [&](int rows) { return std::clamp(rows / kWindowRows, 1, limits.lanes); };

  std::vector<CostCurve::Point> timed;
  const int most_rows = limits.lanes + limits.draft_rows;
  for (int rows = 1; rows - lanes_at(rows) <= limits.draft_rows;) {
    timed.push_back({static_cast<double>(rows), time(lanes_at(rows), rows, 0)});
    if (rows == most_rows || (rows > 1 && gross > kLongRoundSeconds)) break;
    rows = std::min(next_timed_rows(rows, workspace.traits.records_passes), most_rows);
  }

  // What lanes add shows in a round of the same rows with one row a lane.
  Parts parts{.rows = {}, .has_tiles = workspace.traits.records_passes};
  const ModelInfo& model = workspace.model.info();
  parts.misses = {workspace.link.seconds({.fetched_bytes = model.experts.host_bytes()}), model.layers};
  const CostCurve::Point widest = *std::ranges::prev(
      std::ranges::upper_bound(timed, static_cast<double>(limits.lanes), {}, &CostCurve::Point::count));
  const auto most_lanes = static_cast<int>(widest.count);
  const double plain = most_lanes > 1 ? time(most_lanes, most_lanes, 0) : widest.seconds;
  const double alone = timed.front().seconds;
  const double lane = (plain - widest.seconds) / std::max(most_lanes - lanes_at(most_lanes), 1);
  parts.lane = std::clamp(lane, alone / 200, alone / 4);
  double least = 0;
  for (const auto& [rows, seconds] : timed) {
    least = std::max(seconds - parts.lane * lanes_at(static_cast<int>(rows)), least * 1.002);
    parts.rows.add({rows, least});
  }

  for (int lanes = 1; model.has_mtp; lanes = std::min(4 * lanes, most_lanes)) {
    const double without = lanes == most_lanes ? plain : time(lanes, lanes, 0);
    const double pass = (time(lanes, lanes, kPasses) - without) / kPasses;
    parts.mtp_pass.add({static_cast<double>(lanes), std::max({pass, without / 100, parts.mtp_pass.at(lanes / 4.0)})});
    if (lanes == most_lanes) break;
  }
  return RoundCost(std::move(parts));
}

RoundCost::Terms RoundCost::terms(int lanes, double rows, int mtp_passes) const {
  return {factors_[0] * first_row_, factors_[1] * (parts_.rows.at(rows) - first_row_),
          factors_[2] * parts_.lane * lanes, factors_[3] * parts_.mtp_pass.at(lanes) * mtp_passes};
}

double RoundCost::seconds(int lanes, double rows, int mtp_passes) const {
  const Terms each = terms(lanes, rows, mtp_passes);
  return std::accumulate(each.begin(), each.end(), parts_.misses.seconds(rows, lanes * mtp_passes));
}

int RoundCost::tiled(int rows) const {
  constexpr int kLargestTile = 128;
  if (!parts_.has_tiles || fetches_experts() || rows <= 8) return rows;
  return round_up(rows, std::min(static_cast<int>(std::bit_ceil(static_cast<unsigned>(rows))), kLargestTile));
}

// A Kalman filter on the factors' logarithms. What slows all rounds alike may change quickly, and each part slowly. The
// factors drift toward each other, so that a part that was made to look dear, and is then avoided, does not stay so.
void RoundCost::observe(int lanes, int rows, int mtp_passes, double took_seconds, double fetch_seconds) {
  constexpr double kNoise = 0.04 * 0.04;
  constexpr double kCommonChange = 0.01 * 0.01;
  constexpr double kReturnRate = 0.0002;
  constexpr double kLargestError = 0.25;
  parts_.misses.observe(rows, lanes * mtp_passes, fetch_seconds);
  took_seconds = std::max(took_seconds - fetch_seconds, took_seconds / 100);
  Terms shares = terms(lanes, rows, mtp_passes);
  const double expected = std::accumulate(shares.begin(), shares.end(), 0.0);
  for (double& share : shares) share /= expected;
  const double error = std::clamp(std::log(took_seconds / expected), -kLargestError, kLargestError);

  Terms along{};
  for (int i = 0; i < kTerms; ++i) along[i] = std::inner_product(shares.begin(), shares.end(), doubt_[i].begin(), 0.0);
  // A large error is more likely a stall of the machine than news about one part.
  const double variance = std::inner_product(shares.begin(), shares.end(), along.begin(), kNoise + error * error);
  const double anchor = factors_[0];
  for (int i = 0; i < kTerms; ++i) {
    factors_[i] *= std::exp(along[i] / variance * error + kReturnRate * std::log(anchor / factors_[i]));
    for (int j = 0; j < kTerms; ++j) {
      double& doubt = doubt_[i][j];
      doubt -= along[i] * along[j] / variance;
      doubt += kCommonChange + kReturnRate * ((i == j ? kFirstDoubt : 0) - doubt);
    }
  }
}

}  // namespace lockstep
