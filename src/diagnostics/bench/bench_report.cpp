#include "diagnostics/bench/bench_report.h"

#include <algorithm>

#include "base/error.h"

namespace lockstep {
namespace {

struct BenchLine {
  std::string label;
  int calls = 0;
  int launches = 0;
  double microseconds = 0;
  double bytes = 0;
  double flops = 0;
  std::vector<BenchLine> kernels;

  void add(const OpCost& cost) {
    ++calls;
    bytes += cost.bytes;
    flops += cost.flops;
  }
  void add(const LaunchTime& launch) {
    ++launches;
    microseconds += launch.microseconds;
  }
  [[nodiscard]] double floor_microseconds(double bytes_per_second) const { return 1e6 * bytes / bytes_per_second; }
};

BenchLine& line_named(std::vector<BenchLine>& lines, const std::string& label) {
  const auto found = std::ranges::find(lines, label, &BenchLine::label);
  return found != lines.end() ? *found : lines.emplace_back(BenchLine{label});
}

std::vector<BenchLine> lines_by_op(const MeasuredRound& round) {
  std::vector<BenchLine> lines;
  const auto line_of = [&](const OpCost& cost) -> BenchLine& {
    return line_named(lines, (cost.in_mtp ? "head " : "") + cost.label);
  };
  for (const OpCost& cost : round.costs) line_of(cost).add(cost);
  for (const LaunchTime& launch : round.launches) {
    if (launch.call >= std::ssize(round.costs) || !round.costs[launch.call].label.starts_with(launch.op)) {
      fail("the backend's call {}, of {}, is not the one that was counted", launch.call, launch.op);
    }
    BenchLine& line = line_of(round.costs[launch.call]);
    line.add(launch);
    if (launch.kernel != launch.op) line_named(line.kernels, launch.kernel).add(launch);
  }
  return lines;
}

BenchLine round_total(const MeasuredRound& round) {
  BenchLine total{"all ops"};
  for (const OpCost& cost : round.costs) total.add(cost);
  for (const LaunchTime& launch : round.launches) total.add(launch);
  return total;
}

// Of the trunk.
std::string experts_a_layer(const MeasuredRound& round) {
  double experts = 0;
  int layers = 0;
  for (const OpCost& cost : round.costs) {
    if (cost.in_mtp || cost.experts == 0) continue;
    experts += cost.experts;
    ++layers;
  }
  return layers == 0 ? "-" : fmt::format("{:.1f}", experts / layers);
}

void print_op_line(const BenchLine& line, double bytes_per_second) {
  const double floor = line.floor_microseconds(bytes_per_second);
  const double microseconds = std::max(line.microseconds, 1e-3);
  fmt::print("{:<36}{:>9}{:>11.1f}{:>10.2f}{:>10.1f}{:>10.1f}{:>7.0f}%{:>9.2f}\n", line.label, line.launches,
             line.microseconds, line.microseconds / line.calls, line.bytes / 1e6, floor, 100 * floor / microseconds,
             line.flops / microseconds / 1e6);
  for (const BenchLine& kernel : line.kernels) {
    fmt::print("  {:<34}{:>9}{:>11.1f}{:>10.2f}\n", kernel.label, kernel.launches, kernel.microseconds,
               kernel.microseconds / kernel.launches);
  }
}

}  // namespace

void print_round_by_op(const MeasuredRound& round, double bytes_per_second) {
  fmt::print("\n{}: {:.3f} ms as served\n", round.title, round.served_microseconds / 1000);
  fmt::print("{:<36}{:>9}{:>11}{:>10}{:>10}{:>10}{:>8}{:>9}\n", "op, and its kernels", "launches", "us", "us each",
             "MB", "floor us", "share", "TFLOP/s");
  for (const BenchLine& line : lines_by_op(round)) print_op_line(line, bytes_per_second);
  print_op_line(round_total(round), bytes_per_second);
}

void print_round_totals(std::span<const MeasuredRound> rounds, double bytes_per_second) {
  fmt::print("\n{:<48}{:>10}{:>9}{:>9}{:>9}{:>9}{:>7}{:>9}{:>17}\n", "round", "served ms", "ops ms", "launches", "GB",
             "floor ms", "share", "rows/s", "experts a layer");
  for (const MeasuredRound& round : rounds) {
    const BenchLine total = round_total(round);
    const double floor = total.floor_microseconds(bytes_per_second);
    fmt::print("{:<48}{:>10.3f}{:>9.3f}{:>9}{:>9.3f}{:>9.3f}{:>6.0f}%{:>9.0f}{:>17}\n", round.title,
               round.served_microseconds / 1000, total.microseconds / 1000, total.launches, total.bytes / 1e9,
               floor / 1000, 100 * floor / round.served_microseconds, 1e6 * round.rows / round.served_microseconds,
               experts_a_layer(round));
  }
}

}  // namespace lockstep
