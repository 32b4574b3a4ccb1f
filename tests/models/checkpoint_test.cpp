#include <gmock/gmock.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "base/error.h"
#include "checkpoint/formats/matrices.h"
#include "checkpoint/formats/safetensors.h"
#include "checkpoint/host_table.h"
#include "checkpoint/synthetic/synthetic_tensors.h"
#include "models/scorer.h"
#include "models/toy_copy.h"
#include "text/chat/chat_format.h"

namespace lockstep {
namespace {

TEST(Checkpoint, StopsAtTheGenerationConfigsIdsAndTheTokenizersEndToken) {
  const ToyCopy toy("qwen3.5");
  EXPECT_THAT(Checkpoint(toy.path()).stop_ids(), testing::ElementsAre(1002, 1000));
  std::filesystem::remove(toy.path() + "/generation_config.json");
  EXPECT_THAT(Checkpoint(toy.path()).stop_ids(), testing::ElementsAre(1000, 1002));
  toy.write("generation_config.json", R"({"eos_token_id": 7, "do_sample": false, "temperature": 0.6})");
  toy.write("tokenizer_config.json", R"({"eos_token": {"content": "#"}})");
  const Checkpoint checkpoint(toy.path());
  EXPECT_THAT(checkpoint.stop_ids(), testing::ElementsAre(7, 2));
  EXPECT_EQ(checkpoint.generation().temperature, 0);
}

TEST(Checkpoint, PrefersTheTemplateFileToTheDefaultOfTheTokenizersConfig) {
  const ToyCopy toy("tiny-llama");
  toy.write("tokenizer_config.json",
            R"({"chat_template": [{"name": "tools", "template": "a"}, {"name": "default", "template": "b"}]})");
  EXPECT_EQ(Checkpoint(toy.path()).chat_template(), "b");
  toy.write("chat_template.jinja", "\xEF\xBB\xBFz");
  EXPECT_EQ(Checkpoint(toy.path()).chat_template(), "z");
}

TEST(Checkpoint, IdentityFollowsTheWeightsAndTheConfigButNotTheFolder) {
  const std::string identity = Checkpoint(toy_folder("tiny-llama")).identity();
  const ToyCopy toy("tiny-llama");
  EXPECT_EQ(Checkpoint(toy.path()).identity(), identity);
  std::string weights(map_file(toy.path() + "/" + kSingleShardFile).text());
  weights[weights.size() / 7] ^= 1;
  toy.write(kSingleShardFile, weights);
  const std::string retrained = Checkpoint(toy.path()).identity();
  EXPECT_NE(retrained, identity);
  toy.override_text_config({{"rope_theta", 7}});
  EXPECT_NE(Checkpoint(toy.path()).identity(), retrained);
}

TEST(HostTable, ReadsFp8RowsAcrossShardsOfDifferentLengths) {
  const ToyCopy toy("tiny-llama");
  toy.replace_tensors({{"table.shard_0.weight", {ElementType::kE4m3, {2, 2}, "\x38\x40\x48\x50"}},
                       {"table.shard_1.weight", {ElementType::kE4m3, {1, 2}, "\xB8\x3C"}},
                       {"table.weight_scale", stored_tensor(ElementType::kF32, {1}, std::vector{3.0F})}});
  TensorStore tensors = open_safetensors(toy.path());
  HostTable table(tensors, "table", 2);
  table.open(tensors);
  std::vector<float> values;
  for (int64_t row = 0; row < table.rows(); ++row) {
    std::array<Bf16, 2> pair{};
    table.read_ahead(table.locate(row));
    table.decode(table.locate(row), pair.data());
    values.insert(values.end(), {to_float(pair[0]), to_float(pair[1])});
  }
  EXPECT_THAT(values, testing::ElementsAre(3, 6, 12, 24, -3, 4.5));
}

using Synthetic = BackendTest;

// With each row of the identity as an input, the outputs are the weights as the backend reads them.
TEST_F(Synthetic, RecipesHaveTheDeviationAskedOfThem) {
  constexpr int kSize = 256;
  constexpr double kDeviation = 0.0123;
  TensorStore store;
  RecipeWriter writer(store);
  writer.normal("bf16.weight", ElementType::kBf16, {kSize, kSize}, kDeviation);
  writer.mxfp8("mxfp8", kSize, kSize, kDeviation);
  writer.block_fp8("fp8", kSize, kSize, kDeviation);
  writer.affine4("affine", "a seed", kSize, kSize, kDeviation);
  for (const bool compressed : {false, true}) {
    writer.nvfp4(compressed ? "compressed" : "nvfp4", kSize, kSize, compressed);
    writer.nvfp4_global_scale(compressed ? "compressed" : "nvfp4", kDeviation);
  }
  std::vector<Bf16> values(size_t{kSize} * kSize);
  for (size_t i = 0; i < values.size(); i += kSize + 1) values[i] = to_bf16(1);
  const Buffer in = backend_->device.allocate(values.size() * sizeof(Bf16));
  const Buffer out = backend_->device.allocate(in.size_bytes());
  backend_->device.upload(in.data(), values.data(), in.size_bytes());
  for (const char* module : {"bf16", "mxfp8", "fp8", "affine", "nvfp4", "compressed"}) {
    const MatrixSource source = take_matrix(store, module, kSize, kSize);
    const MatrixPtr matrix = backend_->weights.load({&source, 1}, {});
    const auto multiply = [&] {
      backend_->ops.run(
          op::Linear{*matrix, {in.data<Bf16>(), kSize, kSize, kSize}, {out.data<Bf16>(), kSize, kSize, kSize}});
    };
    backend_->ops.reserve_scratch(multiply, RunKind::kReal);
    multiply();
    backend_->device.download(values.data(), out.data(), out.size_bytes());
    backend_->device.wait();
    double sum = 0;
    double squares = 0;
    for (const Bf16 value : values) {
      sum += to_float(value);
      squares += to_float(value) * to_float(value);
    }
    // A mean would send every token to the same experts.
    EXPECT_NEAR(sum / kSize / kSize / kDeviation, 0, 0.02) << module;
    EXPECT_NEAR(std::sqrt(squares) / kSize / kDeviation, 1, 0.05) << module;
  }
}

TEST_F(Synthetic, EachFormatHoldsItsOwnMatrices) {
  const auto formats = [&](const char* name) {
    Checkpoint checkpoint(fmt::format("synthetic:flash-next-fp4,layers=4,experts=16,format={}", name));
    std::set<std::string_view> found;
    for (const auto& [format, size_bytes] : survey_model(checkpoint, *backend_).matrix_bytes) found.insert(format);
    return found;
  };
  using Names = std::set<std::string_view>;
  EXPECT_EQ(formats("fp4-local"), (Names{"BF16", "NVFP4", "MXFP8"}));
  EXPECT_EQ(formats("fp8"), (Names{"BF16", "block FP8"}));
  EXPECT_EQ(formats("mlx4"), (Names{"BF16", "affine"}));
  EXPECT_EQ(formats("q4_k"), (Names{"BF16", "Q8_0", "Q4_K", "Q5_1"}));
  EXPECT_EQ(formats("iq3"), (Names{"BF16", "Q8_0", "IQ3_S", "IQ4_NL"}));
  EXPECT_EQ(formats("exl3"), (Names{"BF16", "EXL3"}));
  EXPECT_THROW(formats("gguf"), Error);
}

// A router's input is as good as independent normal values.
double quarter_cache_hit_rate(const std::string& routing) {
  constexpr int kExperts = 512;
  constexpr int kWidth = 2560;
  constexpr int kWarming = 100;
  constexpr int kCounted = 400;
  Checkpoint checkpoint("synthetic:flash-next-fp4,layers=1,routing=" + routing);
  const std::vector<float> router =
      checkpoint.tensors().take_floats("model.language_model.layers.0.mlp.gate.weight", {kExperts, kWidth});
  std::vector<int> recent;
  std::vector<float> input(kWidth);
  int hits = 0;
  for (uint64_t token = 0; token < kWarming + kCounted; ++token) {
    for (int at = 0; at < kWidth; ++at) input[at] = recipe_normal({.seed = token << 20, .deviation = 1}, at);
    std::vector<std::pair<float, int>> ranked;
    for (const float* row = router.data(); ranked.size() < kExperts; row += kWidth)
      ranked.emplace_back(-std::inner_product(row, row + kWidth, input.data(), 0.0F), ranked.size());
    std::ranges::sort(ranked);
    for (const auto& [logit, expert] : std::span(ranked).first(10)) {
      hits += std::erase(recent, expert) > 0 && token >= kWarming ? 1 : 0;
      recent.insert(recent.begin(), expert);
    }
    recent.resize(std::min<size_t>(recent.size(), kExperts / 4));
  }
  return hits / (10.0 * kCounted);
}

TEST_F(Synthetic, RealRoutingHitsALeastRecentlyUsedCacheAsTheModelIsReportedTo) {
  EXPECT_NEAR(quarter_cache_hit_rate("real"), 0.825, 0.025);
  EXPECT_THROW(quarter_cache_hit_rate("wild"), Error);
}

TEST_F(Synthetic, TensorsAreDistinctAndTextRoundTrips) {
  Checkpoint checkpoint("synthetic:flash-next-fp4,layers=4,experts=16");
  std::set<uint64_t> seeds;
  for (const std::string& name : checkpoint.tensors().names()) {
    const std::optional<Recipe>& recipe = checkpoint.tensors().find(name)->bytes.recipe;
    if (recipe) {
      EXPECT_EQ(seeds.insert(recipe->seed).second, !name.starts_with("mtp.hyper_connection_mixer.")) << name;
    }
  }
  const Tokenizer tokenizer(checkpoint.tokenizer_json(), checkpoint.tokenizer_config_json());
  const ChatPrompt prompt =
      ChatFormat(tokenizer, checkpoint.chat_template()).prompt({.messages = {{.content = "Name 3 foxes, 你好"}}});
  EXPECT_EQ(tokenizer.decode(prompt.tokens),
            "<|im_start|>user\nName 3 foxes, 你好<|im_end|>\n<|im_start|>assistant\n<think>\n");
  EXPECT_EQ(tokenizer.eos_token(), checkpoint.stop_ids().front());
}

}  // namespace
}  // namespace lockstep
