// Other names and layouts of the same weights, which must give the same logits to the bit.
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "models/packer.h"
#include "models/scorer.h"

namespace lockstep {
namespace {

std::string with_part_replaced(std::string name, std::string_view part, std::string_view replacement) {
  const size_t at = name.find(part);
  return at == std::string::npos ? name : name.replace(at, part.size(), replacement);
}

// The rows of `lower` go under those of `upper`.
void append_rows(StoredTensor& upper, const StoredTensor& lower) {
  if (upper.shape.empty()) {
    upper = lower;
    return;
  }
  upper.shape.front() += lower.shape.front();
  upper.bytes += lower.bytes;
}

// From mlx-vlm's layout.
StoredTensors in_mlx_lm_layout(const StoredTensors& tensors) {
  StoredTensors renamed;
  StoredTensors tables;  // by the last part of the name
  std::string table;
  std::vector<int64_t> head_rows;
  for (const auto& [long_name, tensor] : tensors) {
    const std::string name =
        with_part_replaced(with_part_replaced(long_name, "language_model.mtp", "model.mtp"), "language_model.", "");
    if (const size_t at = name.find("shards."); at != std::string::npos) {
      table = name.substr(0, at);
      append_rows(tables[name.substr(name.rfind('.'))], tensor);
    } else if (name.ends_with("ngram_heads_vocab_sizes")) {
      head_rows.resize(tensor.shape.front());
      tensor.bytes.copy(reinterpret_cast<char*>(head_rows.data()), tensor.bytes.size());
    } else if (tensor.type != ElementType::kI64 && name.find("block_inject_weight") == std::string::npos) {
      renamed[name] = tensor;
      const std::string gates = with_part_replaced(long_name, "input_mix_weight_down", "block_inject_weight");
      if (gates != long_name && tensors.contains(gates)) append_rows(renamed[name], tensors.at(gates));
    }
  }
  for (const auto& [part, whole] : tables) {
    const size_t row_bytes = whole.bytes.size() / whole.shape.front();
    for (size_t head = 0, first = 0; head < head_rows.size(); first += head_rows[head++]) {
      renamed[fmt::format("{}{}{}", table, head, part)] = {
          whole.type,
          {head_rows[head], whole.shape.back()},
          whole.bytes.substr(first * row_bytes, head_rows[head] * row_bytes)};
    }
  }
  return renamed;
}

class ReleaseLayouts : public BackendTest {
 protected:
  static constexpr const char* kToy = "tiny-flash-next";

  std::string digest_of(const ToyCopy& copy) {
    const nlohmann::json golden = read_json(toy_folder(kToy) + "/golden.json")["scores"][0];
    Scorer scorer(copy.path(), *backend_);
    EXPECT_FALSE(scorer.score(golden["ids"].get<std::vector<Token>>()).mtp.empty());
    return scorer.logits_digest();
  }

  std::string digest_of(const StoredTensors& tensors) {
    const ToyCopy copy(kToy);
    copy.replace_tensors(tensors);
    return digest_of(copy);
  }

  const StoredTensor junk_ = stored_tensor(ElementType::kF32, {3}, std::vector{1.0F, 2.0F, 3.0F});
};

TEST_F(ReleaseLayouts, FlashNextHasASecondName) {
  const ToyCopy copy(kToy);
  const std::string wanted = digest_of(copy);
  for (const char* type : {"qwen3_8_flash_next", "qwen3_8_flash_next_text"}) {
    copy.override_text_config({{"model_type", type}});
    EXPECT_EQ(digest_of(copy), wanted) << type;
  }
}

TEST_F(ReleaseLayouts, TensorsWithNoUseArePassedOver) {
  StoredTensors tensors = pack_toy(kToy, Packing::kMxfp4).twin;
  const std::string wanted = digest_of(tensors);
  for (const char* name : {"model.hyper_connection_mixer.block_inject_weight.weight",
                           "mtp.hyper_connection_mixer.block_inject_weight.weight", "model.layers.0.ple.hashstats_hits",
                           "model.layers.0.ple.token_lookup", "model.vision_tower.merger.weight"}) {
    tensors[name] = junk_;
  }
  EXPECT_EQ(digest_of(tensors), wanted);
}

TEST_F(ReleaseLayouts, OnlyTheShardThatTheIndexNamesGivesATensor) {
  const StoredTensors tensors = pack_toy(kToy, Packing::kMxfp4).twin;
  const ToyCopy copy(kToy);
  copy.replace_tensors(tensors, {{"lm_head.weight", junk_}, {"model.layers.7.stale", junk_}});
  EXPECT_EQ(digest_of(copy), digest_of(tensors));
}

TEST_F(ReleaseLayouts, MlxLmsLayoutGivesTheLogitsOfMlxVlms) {
  const StoredTensors tensors = pack_toy(kToy, Packing::kMlxJoinable).packed;
  const StoredTensors joined = in_mlx_lm_layout(tensors);
  ASSERT_TRUE(joined.contains("model.layers.0.ple.ple_embedding.ngram_embedding.3.weight"));
  ASSERT_EQ(joined.at("model.mtp.layers.0.mlp_hyper_connection.input_mix_weight_down.scales").shape.front(), 16 + 4);
  EXPECT_EQ(digest_of(joined), digest_of(tensors));
}

TEST_F(ReleaseLayouts, MlxLmsTablesMustHaveTheSizesThatTheConfigGives) {
  const ToyCopy copy(kToy);
  copy.replace_tensors(in_mlx_lm_layout(pack_toy(kToy, Packing::kMlxJoinable).packed));
  copy.override_text_config({{"ngram_vocab_size_base", 54}});
  EXPECT_THAT([&] { digest_of(copy); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("ngram_embedding.0.weight: expected 59 rows")));
}

}  // namespace
}  // namespace lockstep
