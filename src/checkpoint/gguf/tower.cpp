// An `mmproj` file.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "checkpoint/gguf/translation.h"

namespace lockstep {
namespace {

constexpr std::string_view kVisual = "model.visual.";

// The file has a tensor for each of a patch's two frames.
void join_frames(int64_t width, TensorStore& from, TensorStore& to) {
  constexpr size_t kPixels = size_t{16} * 16;
  const std::array<std::vector<float>, 2> frames = {from.take_floats("v.patch_embd.weight", {width, 3, 16, 16}),
                                                    from.take_floats("v.patch_embd.weight.1", {width, 3, 16, 16})};
  std::vector<float> joined(2 * frames[0].size());
  for (size_t at = 0; at < joined.size(); ++at)
    joined[at] = frames.at(at / kPixels % 2)[at / kPixels / 2 * kPixels + at % kPixels];
  add_floats(to, fmt::format("{}patch_embed.proj.weight", kVisual), {width, 3, 2, 16, 16}, joined);
}

}  // namespace

nlohmann::json translate_gguf_tower(const GgufFile& file, TensorStore& from, TensorStore& to) {
  const char* type_key = file.has("clip.projector_type") ? "clip.projector_type" : "clip.vision.projector_type";
  if (file.text(type_key) != "qwen3vl_merger") file.refuse(type_key, "qwen3vl_merger");
  const auto size = [&](const char* name) {
    const std::string key = fmt::format("clip.vision.{}", name);
    if (file.integer(key) < 1 || file.integer(key) > UINT16_MAX) file.refuse(key, "an integer from 1 to 65535");
    return file.integer(key);
  };
  for (const char* key : {"clip.vision.image_mean", "clip.vision.image_std"}) {
    if (file.has(key) && file.numbers(key) != std::vector{0.5, 0.5, 0.5}) file.refuse(key, "0.5 for each channel");
  }
  if (size("patch_size") != 16) file.refuse("clip.vision.patch_size", "16");
  join_frames(size("embedding_length"), from, to);

  const auto move = [&](const std::string& stored, const std::string& module) {
    for (const char* part : {".weight", ".bias"}) {
      const std::string name = fmt::format("{}{}{}", kVisual, module, part);
      if (from.has(stored + part) && !to.has(name)) to.add(name, from.take(stored + part));
    }
  };
  using Names = std::pair<const char*, const char*>;
  for (const auto& [stored, module] : {Names{"v.patch_embd", "patch_embed.proj"},
                                       {"v.position_embd", "pos_embed"},
                                       {"v.post_ln", "merger.norm"},
                                       {"mm.0", "merger.linear_fc1"},
                                       {"mm.2", "merger.linear_fc2"}}) {
    move(stored, module);
  }
  for (int64_t block = 0; block < size("block_count"); ++block) {
    for (const auto& [stored, module] : {Names{"ln1", "norm1"},
                                         {"attn_qkv", "attn.qkv"},
                                         {"attn_out", "attn.proj"},
                                         {"ln2", "norm2"},
                                         {"ffn_up", "mlp.linear_fc1"},
                                         {"ffn_down", "mlp.linear_fc2"}}) {
      move(fmt::format("v.blk.{}.{}", block, stored), fmt::format("blocks.{}.{}", block, module));
    }
  }
  if (const std::vector<std::string_view> unused = from.unused(); !unused.empty())
    fail("{}: tensor {}: not part of a tower that is served", file.name(), unused.front());

  const Shape& places = from.take("v.position_embd.weight").shape;
  return {{"depth", size("block_count")},
          {"hidden_size", size("embedding_length")},
          {"intermediate_size", size("feed_forward_length")},
          {"out_hidden_size", size("projection_dim")},
          {"num_heads", size("attention.head_count")},
          {"spatial_merge_size", file.integer("clip.vision.spatial_merge_size", 2)},
          {"num_position_embeddings", places.empty() ? 0 : places.front()}};
}

}  // namespace lockstep
