#pragma once

#include <span>
#include <string>
#include <vector>

#include "diagnostics/bench/bench_meter.h"

namespace lockstep {

struct MeasuredRound {
  std::string title;
  int rows = 0;
  double served_microseconds = 0;  // the host's work, the copies and the wait included
  std::vector<OpCost> costs;
  std::vector<LaunchTime> launches;
};

// A line for each op, and under it one for each of its kernels.
void print_round_by_op(const MeasuredRound& round, double bytes_per_second);
// A line for each round.
void print_round_totals(std::span<const MeasuredRound> rounds, double bytes_per_second);

}  // namespace lockstep
