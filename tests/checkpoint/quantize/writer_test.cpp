#include "checkpoint/quantize/writer.h"

#include <gtest/gtest.h>

#include <fstream>

#include "base/error.h"
#include "checkpoint/formats/safetensors.h"
#include "checkpoint/scratch_folder.h"
#include "checkpoint/synthetic/synthetic_tensors.h"

namespace lockstep {
namespace {

std::vector<std::byte> all_bytes(const Tensor& tensor) {
  std::vector<std::byte> bytes(tensor.bytes.size_bytes);
  read_bytes(tensor.bytes, 0, bytes);
  return bytes;
}

TEST(CheckpointWriter, WritesRecipesAsAlignedShardsThatReadBack) {
  const ScratchFolder scratch;
  CheckpointContents contents{.config = "{}", .tokenizer = "{}", .chat_template = "{{ x }}"};
  RecipeWriter recipes(contents.tensors);
  recipes.add("a.odd", ElementType::kU8, {3}, {.seed = 1});
  recipes.integers("b.integers", {1, 2, 3});
  recipes.normal("c.longer_than_a_piece", ElementType::kBf16, {2100, 1001}, 1);
  recipes.nvfp4("d", 16, 64, true);  // with a tensor of no bytes
  recipes.nvfp4_global_scale("d", 1);
  write_checkpoint(contents, scratch.path / "out/", 1 << 20);

  EXPECT_EQ(indexed_shards(scratch.path / "out" / kShardIndexFile).size(), 3);
  EXPECT_EQ(read_text(scratch.path / "out/chat_template.jinja"), "{{ x }}");
  const TensorStore written = open_safetensors(scratch.path / "out");
  ASSERT_EQ(written.names(), contents.tensors.names());
  for (const std::string& name : written.names()) {
    const Tensor& tensor = *written.find(name);
    EXPECT_EQ(tensor.shape, contents.tensors.find(name)->shape) << name;
    EXPECT_TRUE(all_bytes(tensor) == all_bytes(*contents.tensors.find(name))) << name;
    EXPECT_EQ(reinterpret_cast<uintptr_t>(tensor.bytes.mapped) % element_bytes(tensor.type), 0) << name;
  }
}

TEST(CheckpointWriter, LeavesNothingOfACheckpointThatIsNotWhole) {
  const ScratchFolder scratch;
  const std::vector<std::byte> half(4);
  {
    CheckpointWriter writer(scratch.path / "out", std::vector<TensorHeader>{{"a", ElementType::kU8, {8}}});
    writer.write("a", 4, half);
    EXPECT_THROW(writer.write("a", 5, half), Error);
    EXPECT_THROW(writer.finish("{}"), Error);
  }
  EXPECT_THROW(CheckpointWriter(scratch.path / "out", std::vector<TensorHeader>{{"a", ElementType::kU8, {1LL << 60}}}),
               Error);
  EXPECT_TRUE(std::filesystem::is_empty(scratch.path));
}

TEST(CheckpointWriter, SparesAFolderThatWasFilledMeanwhile) {
  const ScratchFolder scratch;
  CheckpointWriter writer(scratch.path / "out", {});
  std::filesystem::create_directory(scratch.path / "out");
  std::ofstream(scratch.path / "out/config.json") << "theirs";
  EXPECT_THROW(writer.finish("ours"), Error);
  EXPECT_EQ(read_text(scratch.path / "out/config.json"), "theirs");
}

}  // namespace
}  // namespace lockstep
