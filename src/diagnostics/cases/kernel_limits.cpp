#include "diagnostics/cases/kernel_limits.h"

#include "diagnostics/cases/cases.h"

namespace lockstep::contract {
namespace {

// The most that one block can opt in to, from the CUDA programming guide's table of compute capabilities. For an
// architecture that is not listed it is the least of them.
int most_shared_bytes(int architecture) {
  if (architecture == 90 || architecture == 100 || architecture == 103) return 227 * 1024;
  if (architecture == 80 || architecture == 87) return 163 * 1024;
  return 99 * 1024;
}

}  // namespace

std::vector<std::string> limit_problems(const KernelLimits& kernel) {
  std::vector<std::string> problems;
  const auto expect_at_most = [&](const char* what, int found, int most) {
    if (found <= most) return;
    problems.push_back(
        fmt::format("{} on sm_{}: {} {}, over the limit of {}", kernel.kernel, kernel.architecture, found, what, most));
  };
  expect_at_most("registers a thread", kernel.registers, 255);
  // Registers are handed out 8 at a time, to warps that are spread over four schedulers.
  expect_at_most("registers a block", round_up(kernel.registers, 8) * round_up(kernel.threads, 128), 65536);
  expect_at_most("spilled bytes", kernel.spill_bytes, 0);
  expect_at_most("threads a block", kernel.threads, 1024);
  expect_at_most("bytes of static shared memory", kernel.static_shared_bytes, 48 * 1024);
  expect_at_most("bytes of shared memory", kernel.static_shared_bytes + kernel.dynamic_shared_bytes,
                 most_shared_bytes(kernel.architecture));
  return problems;
}

void add_limit_controls(Cases& cases) {
  const auto add = [&](const std::string& name, const KernelLimits& planted) {
    cases.add_control("limits/" + name, Gate::kLimits, [=](Trial& trial) {
      for (const std::string& problem : limit_problems(planted)) trial.breach(Gate::kLimits, "{}", problem);
    });
  };
  add("a spill", {"Planted", 90, 64, 8, 0, 0, 256});
  add("too many registers for the block", {"Planted", 80, 72, 0, 0, 0, 1024});
  add("Hopper's shared memory on sm_120", {"Planted", 120, 64, 0, 1024, 99 * 1024, 256});
}

}  // namespace lockstep::contract
