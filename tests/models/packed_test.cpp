#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "checkpoint/formats/matrices.h"
#include "diagnostics/verify/equalities.h"
#include "models/packer.h"
#include "models/scorer.h"

namespace lockstep {
namespace {

class Packed : public BackendTest {
 protected:
  void expect_outline_to_weigh_as_the_model(const ToyCopy& copy) {
    Checkpoint checkpoint(copy.path());
    const size_t outlined_bytes = survey_model(checkpoint, *backend_).info.weight_bytes;
    EXPECT_EQ(outlined_bytes, load_model(checkpoint, *backend_)->info().weight_bytes);
  }

  // The order of a sum may follow the format, so the twins may differ as two correct bf16 runs do: by the golden's
  // limit.
  PackedToy expect_twins_agree(const std::string& toy, Packing packing, const nlohmann::json& quantization = {}) {
    PackedToy tensors = pack_toy(toy, packing);
    const nlohmann::json golden = read_json(toy_folder(toy) + "/golden.json")["scores"][0];
    const auto score = [&](const StoredTensors& stored) {
      const ToyCopy copy(toy);
      copy.replace_tensors(stored);
      copy.override_text_config({{"quantization_config", quantization}});
      if (&stored == &tensors.packed) expect_outline_to_weigh_as_the_model(copy);
      return Scorer(copy.path(), *backend_).score(golden["ids"].get<std::vector<Token>>());
    };
    const Scores packed = score(tensors.packed);
    const Scores twin = score(tensors.twin);
    EXPECT_TRUE(within_limits(packed.trunk, twin.trunk, golden));
    EXPECT_TRUE(within_limits(packed.mtp, twin.mtp, golden, "draft_"));
    return tensors;
  }

  void expect_equalities(Packing packing) {
    const ToyCopy copy("flash-next");
    copy.replace_tensors(pack_toy("flash-next", packing).packed);
    Checkpoint checkpoint(copy.path());
    const std::unique_ptr<Model> model = load_model(checkpoint, *backend_);
    const EngineOptions options{.context = 4096, .prompt_cache_gib = 0.25, .warm_up = false};
    const std::vector<EqualityRow> rows = verify_equalities(*backend_, *model, options, {});
    EXPECT_EQ(rows.size(), 6);
    for (const EqualityRow& row : rows) EXPECT_EQ(row.verdict, Verdict::kEqual) << row.name << ": " << row.detail;
  }
};

TEST_F(Packed, AsFp4LocalScoresAsItsTwin) {
  EXPECT_GT(expect_twins_agree("flash-next", Packing::kCompressedScales).exceptions, 0);
}
TEST_F(Packed, WithPlainScalesScoresAsItsTwin) { expect_twins_agree("tiny-flash-next", Packing::kPlainScales); }
TEST_F(Packed, WithCompressedTensorsNamesScoresAsItsTwin) {
  expect_twins_agree("tiny-qwen3.5-moe", Packing::kCompressedTensors);
}
TEST_F(Packed, AsBlockFp8ScoresAsItsTwin) { expect_twins_agree("tiny-flash-next", Packing::kBlockFp8); }
TEST_F(Packed, AsMlxScoresAsItsTwin) {
  EXPECT_THAT(expect_twins_agree("flash-next", Packing::kMlx).affine_bits, testing::ElementsAre(2, 3, 4, 5, 6, 8));
}
TEST_F(Packed, AsMlxWithPlainNormsScoresAsItsTwin) { expect_twins_agree("tiny-flash-next", Packing::kMlxPlainNorms); }
TEST_F(Packed, AsMlxQwen35ScoresAsItsTwin) { expect_twins_agree("tiny-qwen3.5-moe", Packing::kMlx); }
TEST_F(Packed, AsFp8ScoresAsItsTwin) { expect_twins_agree("tiny-flash-next", Packing::kFp8); }
TEST_F(Packed, AsMxfp4WithAnMxfp8TableScoresAsItsTwin) { expect_twins_agree("flash-next", Packing::kMxfp4); }
TEST_F(Packed, AsPackQuantizedScoresAsItsTwin) { expect_twins_agree("tiny-flash-next", Packing::kPackQuantized); }
TEST_F(Packed, AsGptqScoresAsItsTwin) {
  expect_twins_agree("tiny-flash-next", Packing::kGptq, {{"quant_method", "gptq"}});
  expect_twins_agree("tiny-qwen3.5-moe", Packing::kGptqV2,
                     {{"quant_method", "gptq"}, {"checkpoint_format", "gptq_v2"}});
}
TEST_F(Packed, AsAwqScoresAsItsTwin) {
  expect_twins_agree("tiny-flash-next", Packing::kAwq, {{"quant_method", "awq"}, {"version", "GEMM"}});
}
TEST_F(Packed, AsAutoRoundScoresAsItsTwin) {
  for (const auto& [format, packing] : {std::pair{"auto_round:auto_gptq", Packing::kGptq},
                                        {"auto_round", Packing::kGptqV2},
                                        {"auto_round:gptqmodel", Packing::kGptqV2},
                                        {"auto_round:auto_awq", Packing::kAwq}}) {
    SCOPED_TRACE(format);
    expect_twins_agree("tiny-qwen3.5-moe", packing, {{"quant_method", "auto-round"}, {"packing_format", format}});
  }
}

// The memory plan is made from the headers, before any backend has seen a matrix.
TEST_F(Packed, MatricesTakeTheMemoryThatThePlanCounts) {
  constexpr int kRows = 640;
  constexpr int kColumns = 2560;
  TensorStore store;
  const auto add = [&](const std::string& name, ElementType type, int64_t rows, int64_t columns) {
    const Recipe constant{.byte_base = 0x38, .byte_mask = 0};
    store.add(name, {type, {rows, columns}, {nullptr, constant, rows * columns * element_bytes(type)}});
  };
  std::vector<std::string> modules = {"bf16", "mxfp8", "nvfp4", "fp8", "fp8 by row", "mxfp4"};
  add("bf16.weight", ElementType::kBf16, kRows, kColumns);
  add("mxfp8.weight", ElementType::kE4m3, kRows, kColumns);
  add("mxfp8.weight_scale", ElementType::kU8, kRows, kColumns / 32);
  add("nvfp4.weight", ElementType::kU8, kRows, kColumns / 2);
  add("nvfp4.weight_scale", ElementType::kE4m3, kRows, kColumns / 16);
  add("nvfp4.weight_scale_2", ElementType::kF32, 1, 1);
  add("fp8.weight", ElementType::kE4m3, kRows, kColumns);
  add("fp8.weight_scale_inv", ElementType::kBf16, kRows / 128, kColumns / 128);
  add("fp8 by row.weight", ElementType::kE4m3, kRows, kColumns);
  add("fp8 by row.weight_scale", ElementType::kBf16, kRows, 1);
  add("mxfp4.weight_packed", ElementType::kU8, kRows, kColumns / 2);
  add("mxfp4.weight_scale", ElementType::kU8, kRows, kColumns / 32);
  store.set_qweight_packing(AffinePacking::kGptq);
  for (const int groups : {1, kColumns / 128, kColumns / 32}) {
    const std::string& module = modules.emplace_back(fmt::format("gptq/{}", groups));
    add(module + ".qweight", ElementType::kI32, kColumns / 8, kRows);
    add(module + ".scales", ElementType::kF16, groups, kRows);
    add(module + ".qzeros", ElementType::kI32, groups, kRows / 8);
  }
  for (const int bits : {2, 3, 4, 5, 6, 8}) {
    for (const int group : {32, 64, 128}) {
      for (const ElementType type : {ElementType::kBf16, ElementType::kF16, ElementType::kF32}) {
        const std::string& module =
            modules.emplace_back(fmt::format("affine{}/{}/{}", bits, group, element_name(type)));
        add(module + ".weight", ElementType::kU32, kRows, kColumns * bits / 32);
        add(module + ".scales", type, kRows, kColumns / group);
        add(module + ".biases", type, kRows, kColumns / group);
      }
    }
  }
  for (const std::string& module : modules) {
    const MatrixSource source = take_matrix(store, module, kRows, kColumns);
    const size_t held_bytes = backend_->weights.load({&source, 1}, {})->size_bytes();
    EXPECT_LE(held_bytes, loaded_bytes(source) * 101 / 100) << module;
    EXPECT_GE(held_bytes, loaded_bytes(source) * 99 / 100) << module;
    MatrixSource unread = source;
    for (ByteSource* bytes : {&unread.codes, &unread.scales, &unread.biases}) bytes->recipe.reset();
    EXPECT_EQ(backend_->weights.outline({&unread, 1}, {})->size_bytes(), held_bytes) << module;
  }
}

TEST_F(Packed, AsFp4LocalKeepsTheFiveEqualities) { expect_equalities(Packing::kCompressedScales); }
TEST_F(Packed, AsBlockFp8KeepsTheFiveEqualities) { expect_equalities(Packing::kBlockFp8); }
TEST_F(Packed, AsMlxKeepsTheFiveEqualities) { expect_equalities(Packing::kMlx); }
TEST_F(Packed, AsFp8KeepsTheFiveEqualities) { expect_equalities(Packing::kFp8); }

}  // namespace
}  // namespace lockstep
