#include <gtest/gtest.h>

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "base/fingerprint.h"
#include "chosen_backend.h"
#include "diagnostics/cases/sampling/sample_rig.h"

namespace lockstep {
namespace {

using contract::SampleResult;
using contract::SampleRow;
using nlohmann::json;

std::vector<json> vectors_of(const std::string& kind) {
  const json file = json::parse(std::ifstream("tests/ops/sampler-vectors.json"));
  std::vector<json> found;
  for (const char* group : {"upstream", "generated"}) {
    std::ranges::copy_if(file[group], std::back_inserter(found), [&](const json& v) { return v["kind"] == kind; });
  }
  return found;
}

uint64_t seed_of(const json& vector) { return std::stoull(vector["seed"].get<std::string>()); }

// A logit that bf16 cannot hold is given as a bias on zero.
std::vector<SampleRow> rows_of(const json& vector) {
  const std::vector<float> logits = vector["logits"];
  std::vector<Token> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  ids = vector.value("ids", ids);
  const json& settings = vector["settings"];
  SampleRow row{vector["name"],
                std::vector<Bf16>(std::ranges::max(ids) + 1, to_bf16(-HUGE_VALF)),
                {settings["temperature"], settings.value("top_p", 1.0), settings.value("min_p", 0.0), seed_of(vector),
                 settings.value("top_k", 0)}};
  for (size_t index = 0; index < ids.size(); ++index) {
    const bool fits = round_to_bf16(logits[index]) == logits[index];
    row.logits[ids[index]] = to_bf16(fits ? logits[index] : 0);
    if (!fits) row.adjustments.push_back({ids[index], logits[index]});
  }
  std::vector<SampleRow> rows(vector["positions"][1].get<size_t>(), row);
  int position = vector["positions"][0];
  for (SampleRow& each : rows) each.position = position++;
  return rows;
}

std::vector<Token> tokens_of(const std::vector<SampleResult>& results) {
  std::vector<Token> tokens(results.size());
  std::ranges::transform(results, tokens.begin(), [](const SampleResult& result) { return result.drawn.token; });
  return tokens;
}

void expect_vector(const json& vector, const std::vector<Token>& tokens) {
  SCOPED_TRACE(vector["name"].get<std::string>());
  if (vector.contains("tokens")) {
    EXPECT_EQ(tokens, vector["tokens"].get<std::vector<Token>>());
  } else if (vector.contains("token_set")) {
    EXPECT_EQ(std::set(tokens.begin(), tokens.end()), vector["token_set"].get<std::set<Token>>());
  } else {
    for (size_t index = 0; index < vector.at("frequencies").size(); ++index) {
      const auto count = static_cast<double>(std::ranges::count(tokens, vector["ids"][index].get<Token>()));
      EXPECT_NEAR(count / tokens.size(), vector["frequencies"][index].get<double>(), vector["tolerance"].get<double>());
    }
  }
}

TEST(SamplerRule, GivesTheUniformVectors) {
  const std::vector<json> vectors = vectors_of("uniform");
  EXPECT_EQ(vectors.size(), 9);
  for (const json& vector : vectors) {
    const uint64_t key = token_key(position_key(seed_of(vector), vector["position"]), vector["token"]);
    EXPECT_EQ(uniform_of(key), std::stod(vector["u"].get<std::string>())) << vector["name"];
    if (vector.contains("key")) {
      EXPECT_EQ(fmt::format("{:016x}", key), vector["key"].get<std::string>());
    }
  }
}

TEST(SamplerRule, GivesTheFingerprintVectors) {
  const std::vector<json> vectors = vectors_of("token_sha256");
  EXPECT_EQ(vectors.size(), 2);
  for (const json& vector : vectors) {
    const std::vector<uint32_t> ids = vector["ids"];
    EXPECT_EQ(token_sha256(std::vector<Token>(ids.begin(), ids.end())), vector["sha256"].get<std::string>());
  }
}

TEST(SamplerRule, GivesTheDrawVectors) {
  ThreadPool pool(1);
  const std::vector<json> vectors = vectors_of("draw");
  EXPECT_EQ(vectors.size(), 12);
  for (const json& vector : vectors) expect_vector(vector, tokens_of(contract::sample_by_rule(pool, rows_of(vector))));
}

TEST(SamplerRule, NoiseIsInfiniteOnlyWhereTheUniformIsOne) {
  EXPECT_EQ(contract::seed_with_key(~uint64_t{0}, 0, 4), 2870505676250484375U);
  EXPECT_EQ(noise_of(~uint64_t{0} << 11), HUGE_VAL);
  EXPECT_NEAR(noise_of(~uint64_t{0} << 12), 36.04, 0.01);
  EXPECT_NEAR(noise_of(0), -3.62, 0.01);
}

TEST(SamplerRule, ExpAndLogAreWithinOneUnitOfTheLibrarys) {
  const auto near = [](double found, double expected) {
    return found >= std::nextafter(expected, -HUGE_VAL) && found <= std::nextafter(expected, HUGE_VAL);
  };
  for (uint64_t step = 0; step < 100000; ++step) {
    const double u = uniform_of(mix_bits(step));
    const int twos = static_cast<int>(step % 70) - 60;
    const double x = std::ldexp(u, twos);
    ASSERT_TRUE(near(portable_log(x), std::log(x))) << x;
    ASSERT_TRUE(near(portable_log(1 - x / 1024), std::log(1 - x / 1024))) << x;
    ASSERT_TRUE(near(portable_exp(-x), std::exp(-x))) << x;
  }
}

TEST(SamplerRule, SumsInNumpysOrder) {
  std::vector<double> values(100003);
  for (size_t index = 0; index < values.size(); ++index) values[index] = 1.0 / static_cast<double>(index + 1);
  const auto sum = [&](int count) { return pairwise_sum(count, [&](int first, int) { return &values[first]; }); };
  // np.sum(1 / np.arange(1, n + 1))
  EXPECT_EQ(sum(7), 0x1.4be2be2be2be2p+1);
  EXPECT_EQ(sum(127), 0x1.5b38ae9541ca6p+2);
  EXPECT_EQ(sum(1001), 0x1.df22527c7605ap+2);
  EXPECT_EQ(sum(100003), 0x1.82e2b90cc21fap+3);
}

class Sampler : public BackendTest {
 protected:
  std::vector<SampleResult> sample(const std::vector<SampleRow>& rows) {
    ThreadPool pool(1);
    const contract::Settings settings;
    contract::Trial trial(*backend_, pool, settings);
    std::vector<SampleResult> results = contract::sample_on_backend(trial, rows);
    EXPECT_TRUE(trial.breaches.empty());
    return results;
  }

  static SampleRow greedy(const std::vector<float>& logits) {
    SampleRow row{.settings = {.temperature = 0}};
    std::ranges::transform(logits, std::back_inserter(row.logits), to_bf16);
    return row;
  }
};

TEST_F(Sampler, GivesTheDrawVectors) {
  for (const json& vector : vectors_of("draw")) expect_vector(vector, tokens_of(sample(rows_of(vector))));
}

TEST_F(Sampler, AForbiddenTokenLosesEvenWithInfiniteNoise) {
  SampleRow row = greedy({64, 0, 0, 0, 0, 0});
  row.settings = {.seed = 2870505676250484375U};
  SampleRow masked = row;
  masked.mask = {0b101111};
  EXPECT_EQ(tokens_of(sample({row, masked})), (std::vector<Token>{4, 0}));
}

TEST_F(Sampler, AppliesBiasThenRepetitionThenFrequencyThenPresence) {
  // (6 + 2) / 2 - 2 * 0.5 - 0.25 = 2.75, counting one draft.
  std::vector<SampleRow> rows = {greedy({6, 2.75F}), greedy({6, 2.765625F})};
  for (SampleRow& row : rows) {
    row.settings = {.temperature = 0, .repetition_penalty = 2, .frequency_penalty = 0.5F, .presence_penalty = 0.25F};
    row.adjustments = {{0, 2, 1}};
    row.drafts_before = {0};
  }
  EXPECT_EQ(tokens_of(sample(rows)), (std::vector<Token>{0, 1}));
}

TEST_F(Sampler, ReportsTheModelsOwnLogProbabilities) {
  SampleRow row = greedy({1, 0, 1});
  row.adjustments = {{1, 50}};
  row.top_logprobs = 2;
  const SampleResult result = sample({row})[0];
  const double log_sum = std::log(1 + 2 * std::exp(1.0));
  EXPECT_EQ(result.drawn.token, 1);
  EXPECT_NEAR(result.drawn.logprob, -log_sum, 1e-6);
  EXPECT_EQ(result.top[0].token, 0);
  EXPECT_EQ(result.top[1].token, 2);
  EXPECT_NEAR(result.top[1].logprob, 1 - log_sum, 1e-6);
}

}  // namespace
}  // namespace lockstep
