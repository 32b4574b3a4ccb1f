// What the contract does not say about the CPU backend: threads, instruction sets, scratch and bad weights.
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <map>

#include "backends/cpu/cpu.h"
#include "backends/cpu/host.h"
#include "diagnostics/cases/cases.h"
#include "diagnostics/contract/activations.h"
#include "diagnostics/matrices/host_matrix.h"

namespace lockstep {
namespace {

// Runs the contract's cases of the model's ops, and returns the digests of those that pass.
std::map<std::string, uint64_t> contract_digests(Backend& backend, int max_rows, int& failures) {
  contract::Cases cases;
  for (const auto add : {contract::add_row_cases, contract::add_linear_cases, contract::add_experts_cases,
                         contract::add_hc_cases, contract::add_ngram_cases, contract::add_deltanet_cases,
                         contract::add_attend_cases, contract::add_sample_cases}) {
    add(cases);
  }
  ThreadPool pool(1);
  const contract::Settings settings{.max_rows = max_rows};
  std::map<std::string, uint64_t> digests;
  for (const contract::Case& own : cases.all) {
    if (own.planted) continue;
    contract::Trial trial(backend, pool, settings);
    own.run(trial);
    for (const contract::Breach& breach : trial.breaches) fmt::print(stderr, "{}: {}\n", own.name, breach.message);
    failures += trial.breaches.empty() ? 0 : 1;
    digests[own.name] = trial.digest;
  }
  return digests;
}

TEST(CpuBackend, BitsDoNotDependOnThreads) {
  int failures = 0;
  EXPECT_EQ(contract_digests(*make_cpu_backend(1), 130, failures),
            contract_digests(*make_cpu_backend(5), 130, failures));
  EXPECT_EQ(failures, 0);
}

[[noreturn]] void exit_with_failures_on(int64_t targets, const char* chosen) {
  hwy::SetSupportedTargetsForTest(targets);
  const std::unique_ptr<Backend> backend = make_cpu_backend(1);
  int failures = backend->device.info().generation == chosen ? 0 : 1;
  contract_digests(*backend, 17, failures);
  std::_Exit(failures);
}

// A process chooses its instruction set once, so each is tried in a new one.
TEST(CpuBackendDeathTest, EveryInstructionSetKeepsTheContract) {
  testing::GTEST_FLAG(death_test_style) = "threadsafe";
  const int64_t compiled = HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_STATIC_TARGET;
  for (int64_t targets = hwy::SupportedTargets() & compiled; targets != 0; targets &= targets - 1) {
    const int64_t target = targets & -targets;
    EXPECT_EXIT(exit_with_failures_on(target, hwy::TargetName(target)), testing::ExitedWithCode(0), "");
  }
}

#ifdef __x86_64__
TEST(CpuBackendDeathTest, Bf16DotProductsAreChosenOnAmdAloneAndKeepTheContract) {
  testing::GTEST_FLAG(death_test_style) = "threadsafe";
  if ((hwy::SupportedTargets() & HWY_AVX3_DL) == 0) GTEST_SKIP() << "needs AVX-512 with VBMI";
  const bool pay = __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16");
  EXPECT_EXIT(exit_with_failures_on(HWY_AVX3_DL | HWY_AVX3, pay ? "AVX3_BF16" : "AVX3"), testing::ExitedWithCode(0),
              "");
}
#endif

TEST(CpuBackend, ReservedScratchServesFewerRowsAndFollowsNoPointer) {
  const std::unique_ptr<Backend> backend = make_cpu_backend(2);
  contract::Dice dice(1);
  const MatrixPtr matrix = contract::load_part(*backend, {dice, contract::Stored::kBf16, 16, 64});
  std::vector<Bf16> values(3 * 80);
  const auto multiply = [&](int rows) {
    backend->ops.run(op::Linear{*matrix, {values.data(), rows, 64, 80}, {values.data() + 64, rows, 16, 80}});
  };
  const size_t forecast = backend->ops.reserve_scratch([&] { multiply(100'000); }, RunKind::kDry);
  EXPECT_EQ(backend->ops.reserve_scratch([] {}, RunKind::kReal), 0);
  const size_t reserved = backend->ops.reserve_scratch([&] { multiply(100'000); }, RunKind::kReal);
  EXPECT_EQ(reserved, forecast);
  EXPECT_GE(reserved, size_t{100'000} * 64 * sizeof(Bf16));
  multiply(3);
  EXPECT_EQ(backend->ops.reserve_scratch([] {}, RunKind::kReal), reserved);
}

// Two rows of 32 ones, the first with a NaN code among them.
void expect_one_spoilt_output(WeightFormat format, const std::vector<std::byte>& scales) {
  const std::unique_ptr<Backend> backend = make_cpu_backend(1);
  std::vector<std::byte> codes(2 * 32, std::byte{0x38});
  codes[5] = std::byte{0xFF};
  const MatrixSource source{"w", format, 2, 32, {codes.data(), {}, 64}, {scales.data(), {}, scales.size()}};
  std::vector<Bf16> values(40, to_bf16(1));
  backend->ops.run(
      op::Linear{*backend->weights.load({&source, 1}, {}), {values.data(), 1, 32, 32}, {&values[32], 1, 2, 8}});
  EXPECT_TRUE(std::isnan(to_float(values[32])));
  EXPECT_EQ(to_float(values[33]), 32);
}

TEST(CpuBackend, AnFp8NanCodeSpoilsOnlyItsOwnOutput) {
  expect_one_spoilt_output(WeightFormat::kMxfp8, {std::byte{127}, std::byte{127}});
  expect_one_spoilt_output(WeightFormat::kBlockFp8, {std::byte{0x80}, std::byte{0x3F}});
}

TEST(WeightArena, LaysPiecesEndToEndAndKeepsThemWhenItGoes) {
  std::shared_ptr<std::byte> first;
  std::shared_ptr<std::byte> second;
  {
    WeightArena arena;
    first = arena.allocate(100);
    second = arena.allocate(64);
    EXPECT_EQ(second.get(), first.get() + 128);
    constexpr size_t kPastABlock = size_t{100} << 20;
    arena.allocate(kPastABlock).get()[kPastABlock - 1] = std::byte{1};
  }
  first.reset();
  *second = std::byte{7};
  EXPECT_EQ(*second, std::byte{7});
}

TEST(CpuBackend, RefusesWhatItCannotServe) {
  const std::unique_ptr<Backend> backend = make_cpu_backend(1);
  const ByteSource bytes{nullptr, Recipe{}, 1024};
  const std::vector<MatrixSource> uneven{{"a", WeightFormat::kBf16, 4, 8, bytes},
                                         {"b", WeightFormat::kBf16, 4, 16, bytes}};
  EXPECT_THROW(backend->weights.load(uneven, {}), Error);
  const MatrixSource ragged{"c", WeightFormat::kMxfp8, 4, 48, bytes, bytes};
  EXPECT_THROW(backend->weights.load({&ragged, 1}, {}), Error);
  for (const auto& [bits, group] : {std::pair{7, 32}, {4, 16}, {4, 128}}) {
    const MatrixSource affine{.format = WeightFormat::kAffine,
                              .rows = 4,
                              .columns = 64,
                              .codes = bytes,
                              .scales = bytes,
                              .biases = bytes,
                              .bits = bits,
                              .group = group};
    EXPECT_THROW(backend->weights.load({&affine, 1}, {}), Error);
  }
  const MatrixSource cut_off{"d", WeightFormat::kBf16, 400, 8, bytes};
  EXPECT_THROW(backend->weights.load({&cut_off, 1}, {}), Error);
  EXPECT_THROW(std::ignore = backend->ops.layer_bytes(Attention{3, 2, 64}), Error);
  EXPECT_THROW(std::ignore = backend->ops.layer_bytes(DeltaNet{2, 3, 128, 128}), Error);
}

}  // namespace
}  // namespace lockstep
