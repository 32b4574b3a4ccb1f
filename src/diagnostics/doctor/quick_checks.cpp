#include "diagnostics/doctor/quick_checks.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "diagnostics/bench/bench_meter.h"
#include "diagnostics/contract/contract.h"
#include "engine/round/rehearsal.h"

namespace lockstep {
namespace {

constexpr int kQuickContractRows = 17;  // one more than a tile of the decode kernels
constexpr int kTimedDrafts = 3;
constexpr size_t kTimedRounds = 9;

double median_round_seconds(Rehearsal& rehearsal, const RehearsalShape& shape) {
  rehearsal.time(shape);  // the first round of a shape is recorded
  std::array<double, kTimedRounds> seconds{};
  for (double& each : seconds) each = rehearsal.time(shape);
  std::ranges::sort(seconds);
  return seconds[kTimedRounds / 2];
}

}  // namespace

bool run_quick_contract(Backend& backend, const LinePrinter& print) {
  contract::Cases with_model;
  contract::add_mtp_cases(with_model);
  std::vector<contract::Case> cases = contract::list_cases(false);
  std::erase_if(cases, [&](const contract::Case& candidate) {
    return std::ranges::count(with_model.all, candidate.name, &contract::Case::name) > 0;
  });
  return contract::run_contract(
      backend, {.max_rows = kQuickContractRows}, cases, cuda_kernel_limits(), [&](const std::string& line) {
        if (line.starts_with("FAIL") || line.starts_with("MISSED") || line.starts_with("cases")) print(line);
      });
}

void time_rounds(const Backend& backend, Model& model, double bytes_per_second, const LinePrinter& print) {
  const int context = std::min(backend.device.info().traits.timed_context, model.info().max_positions / 2);
  const int most_drafts = model.info().has_mtp ? kTimedDrafts : 0;
  Meter meter(backend, model.info().layers);
  Workspace workspace(
      meter.backend(), model,
      {.context = context + 2 * most_drafts + 1, .parallel = 1, .drafts = most_drafts, .prompt_cache_gib = 0});
  Rehearsal rehearsal(workspace, 1, context, true);
  for (int drafts = 0; drafts <= most_drafts; drafts += kTimedDrafts) {
    const RehearsalShape shape{.rows = 1 + drafts, .depth = drafts};
    const double seconds = median_round_seconds(rehearsal, shape);
    double bytes = 0;
    for (const OpCost& cost : meter.count([&] { workspace.round->run(rehearsal.next(shape)); })) bytes += cost.bytes;
    const double floor_seconds = bytes / bytes_per_second;
    print(fmt::format("{:.3f} ms with {} drafts after {} tokens; its floor is {:.3f} ms, or {:.0f}%", 1e3 * seconds,
                      drafts, context, 1e3 * floor_seconds, 100 * floor_seconds / seconds));
  }
}

}  // namespace lockstep
