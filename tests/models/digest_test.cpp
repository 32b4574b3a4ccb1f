// The toys' logits, bit for bit. digests.tsv holds a digest for each arithmetic version, device generation and case, so
// a sum that is reordered fails here until kArithmeticVersion is raised and its digests are stored.
#include <hwy/targets.h>

#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <sstream>

#include "models/packer.h"
#include "models/scorer.h"
#include "ops/arithmetic_version.h"

namespace lockstep {
namespace {

struct DigestCase {
  const char* name;
  const char* toy;
  std::optional<Packing> packing;
};
constexpr std::array kDigestCases = {
    DigestCase{"tiny_flash_next", "tiny-flash-next", {}},
    DigestCase{"tiny_llama", "tiny-llama", {}},
    DigestCase{"tiny_qwen3", "tiny-qwen3", {}},
    DigestCase{"tiny_qwen3_5_moe", "tiny-qwen3.5-moe", {}},
    DigestCase{"tiny_nvfp4", "tiny-flash-next", Packing::kPlainScales},
    DigestCase{"tiny_block_fp8", "tiny-flash-next", Packing::kBlockFp8},
    DigestCase{"tiny_mlx", "tiny-qwen3.5-moe", Packing::kMlx},
    DigestCase{"flash_next", "flash-next", {}},
    DigestCase{"flash_next_fp4", "flash-next", Packing::kCompressedScales},
    DigestCase{"qwen3_5", "qwen3.5", {}},
};

// The emulator has Hopper's plans, but sums a tile in an order of its own.
std::string generation_of(const Backend& backend) {
  const DeviceInfo info = backend.device.info();
  return info.name.starts_with("emulated") ? "emulated" : info.generation;
}

std::string measure_digest(Backend& backend, const DigestCase& own) {
  constexpr size_t kMostTokens = 700;  // past the indexer's budget
  const ToyCopy copy(own.toy);
  if (own.packing) copy.replace_tensors(pack_toy(own.toy, *own.packing).packed);
  const nlohmann::json golden = read_json(toy_folder(own.toy) + "/golden.json");
  std::vector<Token> ids;
  for (const nlohmann::json& entry : golden["scores"]) {
    if (entry["ids"].size() > ids.size() && entry["ids"].size() <= kMostTokens) entry["ids"].get_to(ids);
  }
  Scorer scorer(copy.path(), backend);
  scorer.score(ids);
  return scorer.logits_digest().substr(0, 16);
}

// By "version case", for one generation.
std::map<std::string, std::string> stored_digests(const std::string& generation) {
  std::map<std::string, std::string> digests;
  std::ifstream file("tests/models/digests.tsv");
  for (std::string version, of, name, digest; file >> version >> of >> name >> digest;) {
    if (of == generation) digests[fmt::format("{} {}", version, name)] = digest;
  }
  return digests;
}

// Prints the line that digests.tsv would need, if it has another.
bool has_stored_digest(Backend& backend, const DigestCase& own) {
  const std::string generation = generation_of(backend);
  const std::string digest = measure_digest(backend, own);
  if (stored_digests(generation)[fmt::format("{} {}", kArithmeticVersion, own.name)] == digest) return true;
  fmt::print(stderr, "not stored: {}\t{}\t{}\t{}\n", kArithmeticVersion, generation, own.name, digest);
  return false;
}

class Digest : public BackendTest, public testing::WithParamInterface<DigestCase> {};

TEST_P(Digest, LogitsKeepTheirBits) {
  const bool is_stored = has_stored_digest(*backend_, GetParam());
  if (stored_digests(generation_of(*backend_)).empty()) GTEST_SKIP() << "no digests are stored for this generation";
  EXPECT_TRUE(is_stored) << "the logits' bits moved, or this arithmetic version has no digest yet";
}

INSTANTIATE_TEST_SUITE_P(Toys, Digest, testing::ValuesIn(kDigestCases),
                         [](const auto& tested) { return std::string(tested.param.name); });

[[noreturn]] void exit_with_moved_digests_on(int64_t target) {
  hwy::SetSupportedTargetsForTest(target);
  const std::unique_ptr<Backend> backend = make_cpu_backend(0);
  int moved = 0;
  for (const DigestCase& own : kDigestCases) moved += has_stored_digest(*backend, own) ? 0 : 1;
  std::_Exit(moved);
}

// A process chooses its instruction set once, so each is tried in a new one.
TEST(DigestDeathTest, OlderInstructionSetsKeepTheirBits) {
  testing::GTEST_FLAG(death_test_style) = "threadsafe";
  for (const int64_t target : {HWY_AVX3, HWY_AVX2}) {
    if ((hwy::SupportedTargets() & target) == 0) continue;
    EXPECT_EXIT(exit_with_moved_digests_on(target), testing::ExitedWithCode(0), "");
  }
}

}  // namespace
}  // namespace lockstep
