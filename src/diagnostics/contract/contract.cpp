#include "diagnostics/contract/contract.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <sstream>

#include "base/workers.h"
#include "diagnostics/cases/kernel_limits.h"

namespace lockstep::contract {
namespace {

constexpr int kMostLinesOfAGate = 4;

bool filter_names(const std::string& filter, const std::string& name) {
  std::istringstream parts(filter);
  for (std::string part; std::getline(parts, part, ',');) {
    if (name.find(part) != std::string::npos) return true;
  }
  return filter.empty();
}

std::string describe(Gate gate) { return fmt::format("gate {} ({})", static_cast<int>(gate), gate_name(gate)); }

class ContractRun {
 public:
  ContractRun(Backend& backend, const Settings& settings, const std::function<void(const std::string&)>& print)
      : backend_(backend), settings_(settings), print_(print), pool_(usable_cores()) {}

  void run(const Case& chosen) {
    const auto start = std::chrono::steady_clock::now();
    Trial trial(backend_, pool_, settings_);
    std::string error;
    try {
      chosen.run(trial);
      trial.check_constants();
    } catch (const std::exception& thrown) {
      error = fmt::format("{}: {}", trial.shape.empty() ? "setting up" : trial.shape, thrown.what());
    }
    if (chosen.planted) {
      judge_control(chosen, trial, error);
    } else {
      judge_case(chosen, trial, error, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
  }

  void check_coverage() {
    for (const std::string& kernel : backend_.ops.kernel_names()) {
      if (!kernel_passes_.emplace(kernel, false).second) continue;
      print_(fmt::format("FAIL    {}: no case launches this kernel", kernel));
      ++failed_;
    }
  }

  void check_limits(const std::vector<KernelLimits>& limits) {
    if (limits.empty()) {
      print_("skip    limits: this build compiled no GPU code");
      ++skipped_;
    }
    std::map<int, std::pair<int, int>> kernels_and_problems;
    for (const KernelLimits& kernel : limits) {
      auto& [kernels, problems] = kernels_and_problems[kernel.architecture];
      ++kernels;
      for (const std::string& problem : limit_problems(kernel)) {
        print_(fmt::format("FAIL    limits: {}: {}", describe(Gate::kLimits), problem));
        ++problems;
      }
    }
    for (const auto& [architecture, counts] : kernels_and_problems) {
      limit_problems_ += counts.second;
      ++(counts.second == 0 ? passed_ : failed_);
      if (counts.second == 0) print_(fmt::format("pass    limits: {} kernels fit sm_{}", counts.first, architecture));
    }
  }

  [[nodiscard]] bool summarize() const {
    const auto passing = std::ranges::count_if(kernel_passes_, [](const auto& kernel) { return kernel.second; });
    // A case that fails before its first launch blames no kernel, and must still show in the last line.
    const auto kernels = std::ssize(kernel_passes_) + unlaunched_;
    print_(fmt::format("cases and controls: {} passed, {} failed, {} skipped", passed_ + red_, failed_ + missed_,
                       skipped_));
    print_(fmt::format(
        "SUMMARY {} kernels: {} pass, {} fail; {} controls: {} red as planted, {} missed; {} limit problems", kernels,
        passing, kernels - passing, red_ + missed_, red_, missed_, limit_problems_));
    return failed_ + missed_ == 0;
  }

 private:
  void judge_case(const Case& chosen, const Trial& trial, const std::string& error, double seconds) {
    const bool passes = error.empty() && trial.breaches.empty();
    for (const std::string& kernel : trial.kernels) kernel_passes_.emplace(kernel, true).first->second &= passes;
    ++(passes ? passed_ : failed_);
    if (passes) {
      std::string line = fmt::format("pass    {:<48} {:5.1f} s", chosen.name, seconds);
      if (trial.digest != 0) {
        line += fmt::format("  {:3.0f}% of the bound  bits {:08x}", 100 * trial.worst_error, trial.digest >> 32);
      }
      return print_(line);
    }
    if (trial.kernels.empty()) ++unlaunched_;
    std::map<Gate, int> counts;
    for (const Breach& breach : trial.breaches) {
      if (++counts[breach.gate] > kMostLinesOfAGate) continue;
      print_(fmt::format("FAIL    {}: {}: {}", chosen.name, describe(breach.gate), breach.message));
    }
    for (const auto& [gate, count] : counts) {
      if (count <= kMostLinesOfAGate) continue;
      print_(fmt::format("FAIL    {}: {}: {} more", chosen.name, describe(gate), count - kMostLinesOfAGate));
    }
    if (!error.empty()) print_(fmt::format("FAIL    {}: {}", chosen.name, error));
  }

  void judge_control(const Case& control, const Trial& trial, const std::string& error) {
    const bool red = error.empty() && std::ranges::count(trial.breaches, *control.planted, &Breach::gate) > 0;
    ++(red ? red_ : missed_);
    print_(fmt::format("{:<7} {}: {}{}", red ? "red" : "MISSED", control.name, describe(*control.planted),
                       error.empty() ? "" : ": " + error));
  }

  Backend& backend_;
  const Settings& settings_;
  const std::function<void(const std::string&)>& print_;
  ThreadPool pool_;
  std::map<std::string, bool> kernel_passes_;
  int passed_ = 0;
  int failed_ = 0;
  int skipped_ = 0;
  int unlaunched_ = 0;
  int red_ = 0;
  int missed_ = 0;
  int limit_problems_ = 0;
};

}  // namespace

bool run_contract(Backend& backend, const Settings& settings, const std::vector<Case>& cases,
                  const std::vector<KernelLimits>& limits, const std::function<void(const std::string&)>& print) {
  const auto named = [&](const Case& candidate) { return filter_names(settings.filter, candidate.name); };
  if (std::ranges::none_of(cases, named)) {
    fail("FILTER: no case has \"{}\" in its name; names start with an op, such as linear or attend", settings.filter);
  }
  ContractRun run(backend, settings, print);
  for (const Case& candidate : cases) {
    if (named(candidate) && !(settings.quick && candidate.slow)) run.run(candidate);
  }
  if (settings.filter.empty() && settings.max_rows == Settings{}.max_rows) run.check_coverage();
  if (filter_names(settings.filter, "limits/")) run.check_limits(limits);
  return run.summarize();
}

}  // namespace lockstep::contract
