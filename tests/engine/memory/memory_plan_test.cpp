// The memory plan of Flash Next at full size, on machines that are only described.
#include "engine/memory/memory_plan.h"

#include <gtest/gtest.h>

#include "checkpoint/checkpoint.h"
#include "chosen_backend.h"
#include "engine/round/workspace.h"

namespace lockstep {
namespace {

size_t gib(double count) { return static_cast<size_t>(count * (size_t{1} << 30)); }

class FullSizePlan : public testing::Test {
 protected:
  static Model& outline() {
    static const std::unique_ptr<Backend> backend = make_cpu_backend(1);
    // The number of experts changes the weights, which each test gives, and next to nothing else.
    static Checkpoint checkpoint("synthetic:flash-next-fp4,experts=16");
    static const ModelSurvey survey = survey_model(checkpoint, *backend);
    return *survey.outline;
  }

  // A GPU's round for this model, as its dry run gives it: a fixed part, the indexer's scores, and each row's share.
  static MemoryForecast forecast_on(const DeviceInfo& device, const EngineOptions& options) {
    return forecast_memory(outline().info(), options, device, [](const RoundLimits& limits) {
      const size_t rows = limits.rows;
      return (size_t{583} << 20) + std::min(size_t{512} << 20, rows << 18) + rows * (122 << 10);
    });
  }

  static DeviceInfo gpu(double total_gib, double free_gib) {
    return after_loading({.name = "the GPU", .total_bytes = gib(total_gib), .free_bytes = gib(free_gib)},
                         {.weight_bytes = gib(71.3)});
  }

  // What a DGX Spark's owners report: MemTotal, and MemAvailable when idle. The passes have taken 2.2 GiB.
  static DeviceInfo spark(double weights_gib) {
    return {.name = "GB10",
            .total_bytes = gib(121.69),
            .free_bytes = gib(115.85 - weights_gib - 2.2),
            .is_integrated = true};
  }

  static MemoryPlan plan_with_table(const EngineOptions& options, const DeviceInfo& device, double table_gib) {
    ModelInfo model = outline().info();
    model.host_table_bytes = gib(table_gib);
    return plan_memory(options, model, device, round_limits(options, model, device), gib(2.2));
  }

  static size_t pool_bytes(const MemoryPlan& plan) {
    const LayerBytes& bytes = outline().info().lane_bytes;
    return bytes.slot * plan.store.slots + bytes.page * plan.store.pages + bytes.log_row * plan.store.log_rows;
  }
};

TEST_F(FullSizePlan, AnH200TakesSixtyFourLongLanesAndTheirCache) {
  for (const std::optional<double> cap : {std::optional(32.0), std::optional<double>()}) {
    const MemoryForecast forecast =
        forecast_on(gpu(139.8, 139), {.context = 140000, .parallel = 64, .prompt_cache_gib = cap});
    ASSERT_TRUE(forecast.plan) << forecast.refusal;
    EXPECT_EQ(forecast.limits.rows, 8192);
    EXPECT_GE(forecast.plan->snapshots(), 3 * 64);
    EXPECT_GE(forecast.plan->store.pages, 16 * pages_for(30128));
    EXPECT_GE(forecast.plan->cache_cap_bytes, size_t{3} * 64 * (111 + 20 * 2) << 20);
  }
  EXPECT_EQ(forecast_on(gpu(139.8, 139), {}).plan.value().context, 262144);
}

TEST_F(FullSizePlan, AnH100StartsWithNarrowerPassesAndAShorterContext) {
  for (const double free_gib : {77.5, 78.0, 78.6}) {
    const DeviceInfo device = gpu(79.2, free_gib);
    const MemoryForecast forecast = forecast_on(device, {});
    ASSERT_TRUE(forecast.plan) << forecast.refusal;
    EXPECT_GE(forecast.limits.rows, 2048);
    EXPECT_LT(forecast.limits.rows, 8192);
    EXPECT_GT(forecast.plan->context, 65536);
    EXPECT_GE(forecast.plan->snapshots(), 4);
    EXPECT_LE(forecast.round_bytes + pool_bytes(*forecast.plan) + gib(0.5), device.free_bytes);
  }
}

// Served on an H100 with 78.5 GiB free, the default plan had passes of 4,096 rows and a context of 98,752.
TEST_F(FullSizePlan, TheForecastForAnH100IsALittleUnderWhatOneGave) {
  const MemoryForecast forecast = forecast_on(gpu(79.2, 78.5), {});
  EXPECT_EQ(forecast.limits.rows, 4096);
  EXPECT_LE(forecast.plan.value().context, 98752);
  EXPECT_GE(forecast.plan.value().context, 88000);
}

TEST_F(FullSizePlan, PassesGiveWayToAContextThatWasAskedFor) {
  const DeviceInfo device = gpu(79.2, 78);
  const int most = forecast_on(device, {.prompt_cache_gib = 0}).plan.value().context;
  const MemoryForecast longer = forecast_on(device, {.context = most + 16384});
  ASSERT_TRUE(longer.plan) << longer.refusal;
  EXPECT_LT(longer.limits.rows, forecast_on(device, {}).limits.rows);
}

TEST_F(FullSizePlan, NamesTheFlagThatDoesNotFit) {
  const auto refusal = [](const EngineOptions& options) { return forecast_on(gpu(79.2, 78), options).refusal; };
  EXPECT_TRUE(refusal({.parallel = 64}).starts_with("--parallel 64 needs ")) << refusal({.parallel = 64});
  EXPECT_TRUE(refusal({.context = 262144}).starts_with("--context 262144 needs ")) << refusal({.context = 262144});
  EXPECT_THROW(refusal({.context = 300000}), std::runtime_error);
}

TEST_F(FullSizePlan, ASparkKeepsRoomForTheTableAndAReserve) {
  const DeviceInfo device = spark(71.4);
  const MemoryPlan plan = plan_with_table({}, device, 26.8);
  EXPECT_EQ(plan.context, 262144);
  EXPECT_GE(plan.snapshots(), 8);
  EXPECT_EQ(plan.table_bytes, gib(26.8));
  EXPECT_LE(pool_bytes(plan) + gib(26.8) + gib(4), device.free_bytes);

  DeviceInfo own_memory = device;
  own_memory.is_integrated = false;
  EXPECT_GT(pool_bytes(plan_with_table({}, own_memory, 26.8)), pool_bytes(plan) + gib(30));
}

TEST_F(FullSizePlan, OnASparkALargeTableGivesWayToOneContext) {
  const DeviceInfo device = spark(76);
  const MemoryPlan plan = plan_with_table({}, device, 47.7);
  EXPECT_EQ(plan.context, 262144);
  EXPECT_GT(plan.table_bytes, gib(20));
  EXPECT_LE(pool_bytes(plan) + plan.table_bytes + gib(4), device.free_bytes);
  EXPECT_EQ(plan_with_table({.prompt_cache_gib = 12}, device, 47.7).cache_cap_bytes, gib(12));
}

TEST_F(FullSizePlan, ASparkWithoutATableLeavesTheHostAnEighth) {
  const DeviceInfo device = spark(71.4);
  const size_t taken_bytes = pool_bytes(plan_with_table({}, device, 0));
  EXPECT_LE(taken_bytes + device.total_bytes / 8, device.free_bytes);
  EXPECT_GE(taken_bytes + device.total_bytes / 8 + gib(1), device.free_bytes);
}

using DryRun = BackendTest;

TEST_F(DryRun, OfAnOutlineGivesTheBytesThatARoundTakes) {
  for (const char* toy : {"flash-next", "qwen3.5", "tiny-qwen3.5-moe", "tiny-llama"}) {
    SetUp();  // a backend keeps its scratch
    Checkpoint checkpoint(std::string("tests/models/") + toy);
    const EngineOptions options{.prompt_chunk = 4096, .prompt_cache_gib = 0, .draft_low_ids = 100};
    const ModelSurvey survey = survey_model(checkpoint, *backend_);
    const size_t forecast =
        forecast_workspace(*backend_, *survey.outline, survey.info, options, backend_->device.info()).round_bytes;
    const std::unique_ptr<Model> model = load_model(checkpoint, *backend_);
    EXPECT_EQ(survey.info.weight_bytes, model->info().weight_bytes) << toy;
    const Workspace workspace(*backend_, *model, options);
    EXPECT_EQ(forecast, workspace.round->size_bytes() + workspace.vocabulary.size_bytes()) << toy;
  }
}

}  // namespace
}  // namespace lockstep
