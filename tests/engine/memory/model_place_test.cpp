// Flash Next at full size on small cards, which are only described.
#include "engine/memory/model_place.h"

#include <gmock/gmock.h>

namespace lockstep {
namespace {

using testing::HasSubstr;

ModelInfo flash_next_with(double expert_bits) {
  ModelInfo model{.max_positions = 262144,
                  .layers = 48,
                  .lane_bytes = {.slot = 126 << 20, .log_row = 1 << 20, .page = 1900 << 10},
                  .embedding_bytes = gibibytes(1.18),
                  .experts = {.count = 512, .layers = 49, .weights = size_t{49} * 512 * 3 * 640 * 2560}};
  model.experts.bytes = static_cast<size_t>(static_cast<double>(model.experts.weights) * expert_bits / 8);
  model.experts.first_layer_bytes = model.experts.bytes / 49;
  model.weight_bytes = model.experts.bytes + gibibytes(6.8);
  return model;
}

ModelPlace place_on(double gpu_gib, double host_gib, const EngineOptions& options = {}, double expert_bits = 4.5) {
  const DeviceInfo device{.name = "the GPU",
                          .total_bytes = gibibytes(gpu_gib),
                          .free_bytes = gibibytes(gpu_gib - 0.6),
                          .host_free_bytes = gibibytes(host_gib)};
  return place_model(flash_next_with(expert_bits), options, device,
                     [&](const ModelInfo& info, const DeviceInfo& loaded) {
                       return forecast_memory(info, options, loaded, [](const RoundLimits& limits) {
                         return gibibytes(0.6) + (size_t{165} << 10) * limits.rows;
                       });
                     });
}

TEST(ModelPlace, LeavesAModelThatFitsWhole) {
  const ModelPlace place = place_on(96, 8);
  EXPECT_TRUE(place.forecast.plan);
  EXPECT_FALSE(place.info.experts.split);
}

TEST(ModelPlace, GivesExpertsWhatLanesAndPassesLeave) {
  int kept = 0;
  for (const double gib : {16, 24, 32, 48}) {
    const ModelPlace place = place_on(gib, 120, {.context = 32768, .parallel = 4});
    ASSERT_TRUE(place.forecast.plan) << place.forecast.refusal;
    const MemoryPlan plan = place.forecast.plan.value_or(MemoryPlan{});
    EXPECT_GT(place.info.experts.split.kept, std::exchange(kept, place.info.experts.split.kept));
    EXPECT_EQ(plan.context, 32768);
    EXPECT_GE(plan.snapshots(), 3);
    EXPECT_EQ(place.forecast.limits.rows, 8192);
    const size_t taken = place.info.device_bytes() + place.forecast.round_bytes + plan.room_bytes;
    EXPECT_LT(taken, gibibytes(gib));
    EXPECT_GT(taken, gibibytes(gib - 2.5));
  }
}

TEST(ModelPlace, FitsA32GbCardBeside64GbOfHostMemory) {
  const ModelPlace place = place_on(31.8, 58);
  ASSERT_TRUE(place.forecast.plan) << place.forecast.refusal;
  const MemoryPlan plan = place.forecast.plan.value_or(MemoryPlan{});
  EXPECT_GT(plan.context, 100000);
  const ExpertSizes& experts = place.info.experts;
  EXPECT_LT(experts.device_bytes() + experts.host_bytes(), experts.bytes * 102 / 100);
  EXPECT_LT(place.info.pinned_bytes() + plan.host_cache_bytes, gibibytes(55));
}

TEST(ModelPlace, RefusesWithWhatWouldFit) {
  EXPECT_THAT(place_on(24, 30).forecast.refusal, testing::ContainsRegex("It takes [0-9.]+ GiB more of either$"));
  EXPECT_THAT(place_on(24, 90, {}, 8).forecast.refusal,
              HasSubstr("or a release in NVFP4, whose experts take 64.6 GiB"));
  EXPECT_THAT(place_on(6, 120).forecast.refusal, HasSubstr("even with all its experts in host memory"));
  EXPECT_FALSE(place_on(24, 30).forecast.plan);
}

}  // namespace
}  // namespace lockstep
