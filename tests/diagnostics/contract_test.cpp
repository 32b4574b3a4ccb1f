// The contract's own verdicts. Its cases are run by `lockstep contract`.
#include "diagnostics/contract/contract.h"

#include <gtest/gtest.h>

#include "backends/cpu/cpu.h"
#include "diagnostics/contract/activations.h"
#include "diagnostics/contract/inputs.h"

namespace lockstep::contract {
namespace {

struct Verdict {
  bool passed = false;
  std::string text;
  std::string summary;

  [[nodiscard]] bool says(const std::string& part) const { return text.find(part) != std::string::npos; }
};

Verdict verdict_of(const Cases& cases, const Settings& settings, const std::vector<KernelLimits>& limits = {}) {
  Verdict verdict;
  verdict.passed = run_contract(*make_cpu_backend(1), settings, cases.all, limits, [&](const std::string& line) {
    verdict.text += line + "\n";
    verdict.summary = line;
  });
  return verdict;
}

void launch_gather(Trial& trial) {
  const GuardedRows in(trial, {"in", 8}, 1, false, fill_with_noise);
  const GuardedRows out(trial, {"out", 8, Field::Role::kOutput}, 1, false, {});
  const GuardedBytes rows = guarded(trial, "rows", std::vector{0});
  trial.launch([&] { trial.backend.ops.run(op::Gather{in.view(), rows.data<int32_t>(), 1, out.view()}); });
}

TEST(Contract, AKernelThatNoCaseLaunchesFailsAWholeRun) {
  Cases cases;
  cases.add("gather/one", launch_gather);
  const Verdict whole = verdict_of(cases, {});
  EXPECT_FALSE(whole.passed);
  EXPECT_TRUE(whole.says("attend: no case launches this kernel"));
  EXPECT_FALSE(whole.says("gather: no case"));

  const Verdict filtered = verdict_of(cases, {.filter = "nothing,gather"});
  EXPECT_TRUE(filtered.passed);
  EXPECT_EQ(filtered.summary,
            "SUMMARY 1 kernels: 1 pass, 0 fail; 0 controls: 0 red as planted, 0 missed; 0 limit problems");
}

TEST(Contract, AControlMustBreachItsOwnGate) {
  Cases cases;
  cases.add_control("x/red", Gate::kRepeat, [](Trial& trial) { trial.breach(Gate::kRepeat, "planted"); });
  cases.add_control("x/green", Gate::kRepeat, [](Trial& /*trial*/) {});
  cases.add_control("x/other gate", Gate::kRepeat, [](Trial& trial) { trial.breach(Gate::kBounds, "planted"); });
  cases.add_control("x/throws", Gate::kRepeat, [](Trial& /*trial*/) { fail("broken"); });
  const Verdict verdict = verdict_of(cases, {.filter = "x/"});
  EXPECT_FALSE(verdict.passed);
  EXPECT_TRUE(verdict.says("4 controls: 1 red as planted, 3 missed"));
}

TEST(Contract, ACaseThatThrowsFailsAndTheNextOneRuns) {
  Cases cases;
  cases.add("x/throws", [](Trial& /*trial*/) { fail("no room"); });
  cases.add("x/passes", launch_gather);
  const Verdict verdict = verdict_of(cases, {.filter = "x/"});
  EXPECT_FALSE(verdict.passed);
  EXPECT_TRUE(verdict.says("FAIL    x/throws: setting up: no room"));
  EXPECT_TRUE(verdict.says("pass    x/passes"));
  EXPECT_TRUE(verdict.says("1 pass, 1 fail"));
}

TEST(Contract, AKernelFailsIfAnyOfItsCasesDoes) {
  Cases cases;
  cases.add("x/nan", [](Trial& trial) {
    launch_gather(trial);
    trial.shape = "7 rows";
    expect_within_bounds(trial, {"out", 2}, "row 3", std::vector{to_bf16(1), to_bf16(NAN)}, Approxes{{1}, {2, 1e6}});
  });
  cases.add("x/passes", launch_gather);
  const Verdict verdict = verdict_of(cases, {.filter = "x/"});
  EXPECT_FALSE(verdict.passed);
  EXPECT_TRUE(verdict.says("x/nan: gate 1 (reference): 7 rows: out row 3 column 1: got nan, expected 2"));
  EXPECT_TRUE(verdict.says("1 kernels: 0 pass, 1 fail"));
}

TEST(Contract, AnExactValueAllowsOnlyItsNearestBf16) {
  const Approxes exact{{1 + 0x1p-7 * 0.75}};
  EXPECT_EQ(count_strays({"out", 1}, std::vector{to_bf16(1 + 0x1p-7F)}, exact), 0);
  EXPECT_EQ(count_strays({"out", 1}, std::vector{to_bf16(1)}, exact), 1);
}

TEST(Contract, LimitsFollowTheArchitecture) {
  Cases cases;
  add_limit_controls(cases);
  const KernelLimits on_hopper{"Large", 90, 128, 0, 0, 200 * 1024, 384};
  EXPECT_TRUE(verdict_of(cases, {.filter = "limits"}, {on_hopper}).passed);

  KernelLimits on_ampere = on_hopper;
  on_ampere.architecture = 86;
  const Verdict verdict = verdict_of(cases, {.filter = "limits"}, {on_hopper, on_ampere});
  EXPECT_FALSE(verdict.passed);
  EXPECT_TRUE(verdict.says("Large on sm_86: 204800 bytes of shared memory, over the limit of 101376"));
  EXPECT_TRUE(verdict.summary.ends_with("; 1 limit problems"));
}

TEST(Contract, AFilterThatNamesNothingIsAnError) {
  Cases cases;
  cases.add("gather/one", launch_gather);
  EXPECT_THROW(verdict_of(cases, {.filter = "gahter"}), Error);
}

}  // namespace
}  // namespace lockstep::contract
