// A checkpoint that a trainer saved, completed from the one that is loaded.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/contents.h"
#include "checkpoint/settings/tokenizer_files.h"

namespace lockstep {
namespace {

// Returns the mappings that those tensors lie in.
std::vector<Mapping> borrow(TensorStore& tensors, const CheckpointContents& loaded,
                            std::span<const std::string_view> prefixes) {
  const auto is_part = [&](std::string_view name) {
    return std::ranges::any_of(prefixes, [&](std::string_view prefix) { return name.starts_with(prefix); });
  };
  if (std::ranges::any_of(prefixes, [&](std::string_view prefix) { return tensors.has_prefix(prefix); })) return {};
  std::vector<Mapping> held = loaded.tensors.memory();
  for (const auto* more : {&loaded.head_memory, &loaded.tower_memory})
    held.insert(held.end(), more->begin(), more->end());
  std::vector<Mapping> needed;
  for (const std::string& name : loaded.tensors.names()) {
    if (!is_part(name)) continue;
    const Tensor& tensor = *loaded.tensors.find(name);
    tensors.add(name, tensor);
    const auto home = std::ranges::find_if(held, [&](const Mapping& one) {
      return std::less_equal()(one.data.get(), tensor.bytes.mapped) &&
             std::less()(tensor.bytes.mapped, one.data.get() + one.size_bytes);
    });
    if (home == held.end()) continue;
    needed.push_back(*home);
    held.erase(home);
  }
  return needed;
}

CheckpointContents read_update(const std::filesystem::path& folder, const CheckpointContents& loaded) {
  if (loaded.is_gguf) fail("the loaded model is in GGUF, and only one in safetensors can be updated");
  CheckpointContents contents{.name = loaded.name,
                              .config = read_text_if_present(folder / "config.json").value_or(loaded.config),
                              .generation_config = read_text_if_present(folder / "generation_config.json"),
                              .tokenizer = loaded.tokenizer,
                              .tokenizer_config = loaded.tokenizer_config,
                              .processors = read_processor_files(folder)};
  contents.tensors = read_folder_tensors(folder, contents.config);
  if (!contents.generation_config) contents.generation_config = loaded.generation_config;
  if (std::filesystem::exists(folder / "tokenizer.json")) read_tokenizer_files(folder, contents);
  if (contents.chat_template.empty() || loaded.is_template_given) {
    contents.chat_template = loaded.chat_template;
    contents.tool_template = loaded.tool_template;
    contents.is_template_given = loaded.is_template_given;
  }
  if (contents.processors == "{}") contents.processors = loaded.processors;
  return contents;
}

}  // namespace

Checkpoint::Checkpoint(const std::filesystem::path& folder, const Checkpoint& loaded)
    : Checkpoint(read_update(folder, *loaded.contents_)) {
  update_folder_ = folder;
  most_picture_rows_ = loaded.most_picture_rows_;
  contents_->head_memory = borrow(contents_->tensors, *loaded.contents_, std::array<std::string_view, 1>{"mtp."});
  if (loaded.picture_rows() == 0) {
    most_picture_rows_ = 0;
    return;
  }
  contents_->tower_memory = borrow(contents_->tensors, *loaded.contents_, kTowerPrefixes);
  if (picture_rows() > 0) return;
  nlohmann::json whole = config_->json();
  whole["vision_config"] = loaded.config().json()["vision_config"];
  whole.erase("language_model_only");
  contents_->config = whole.dump();
  *config_ = Config(contents_->config, "config.json");
}

}  // namespace lockstep
