#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "checkpoint/config.h"
#include "checkpoint/contents.h"
#include "checkpoint/formats/mlx.h"
#include "checkpoint/formats/safetensors.h"
#include "checkpoint/hub/hub.h"
#include "checkpoint/hub/hub_cache.h"
#include "checkpoint/synthetic/synthetic.h"

namespace lockstep {
namespace {

void refuse_gguf_folder(const std::filesystem::path& folder) {
  if (std::filesystem::exists(folder / kSingleShardFile) || std::filesystem::exists(folder / kShardIndexFile)) return;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (entry.path().extension() == ".gguf") {
      fail("{} is a GGUF file; only safetensors checkpoints are served", entry.path().string());
    }
  }
}

CheckpointContents read_folder(const std::filesystem::path& folder, std::string name,
                               const ShardMapper& stand_ins = {}) {
  refuse_gguf_folder(folder);
  CheckpointContents contents;
  contents.name = std::move(name);
  contents.config = read_text(folder / "config.json");
  contents.generation_config = read_text_if_present(folder / "generation_config.json");
  contents.tokenizer = read_text(folder / "tokenizer.json");
  contents.tokenizer_config = read_text_if_present(folder / "tokenizer_config.json").value_or("{}");
  contents.chat_template = read_text_if_present(folder / "chat_template.jinja").value_or("");
  contents.tensors = open_safetensors(folder, stand_ins);
  undo_mlx_names(contents.tensors);
  return contents;
}

CheckpointContents find_contents(const std::string& model) {
  if (model.starts_with(kSyntheticPrefix)) return make_synthetic(model);
  std::error_code ignored;
  if (std::filesystem::is_directory(model, ignored)) {
    // The added slash makes "a/b", "a/b/" and "a/b/." end alike.
    return read_folder(model, std::filesystem::absolute(model + "/").lexically_normal().parent_path().filename());
  }
  if (model.ends_with(".gguf")) fail("{} is a GGUF file; only safetensors checkpoints are served", model);
  if (std::filesystem::exists(model, ignored)) fail("{} is a file; name the folder that holds config.json", model);
  if (parse_hub_name(model)) return read_folder(find_or_pull_model(model), model);
  fail("{}: no such folder, and not a hub name (OWNER/NAME)", model);
}

// tokenizer_config.json holds one template, or a list of named ones.
std::string default_template(const Config& tokenizer_config) {
  constexpr const char* kKey = "chat_template";
  if (!tokenizer_config.has(kKey) || !tokenizer_config.json()[kKey].is_array()) return tokenizer_config.text(kKey, "");
  for (const Config& entry : tokenizer_config.sections(kKey)) {
    if (entry.text("name") == "default") return entry.text("template");
  }
  return "";
}

std::string eos_text(const Config& tokenizer_config) {
  const bool is_object = tokenizer_config.has("eos_token") && tokenizer_config.json()["eos_token"].is_object();
  return is_object ? tokenizer_config.section("eos_token").text("content") : tokenizer_config.text("eos_token", "");
}

std::optional<Token> find_eos_token(const Config& tokenizer_config, const std::string& tokenizer_json) {
  const std::string text = eos_text(tokenizer_config);
  if (text.empty()) return std::nullopt;
  if (tokenizer_config.has("added_tokens_decoder")) {
    const Config added = tokenizer_config.section("added_tokens_decoder");
    for (const auto& entry : added.json().items()) {
      const std::string& id = entry.key();
      Token token = 0;
      const bool is_number = std::from_chars(id.data(), id.data() + id.size(), token).ec == std::errc();
      if (is_number && added.section(id).text("content") == text) return token;
    }
  }
  const Config tokenizer(tokenizer_json, "tokenizer.json");
  for (const Config& token : tokenizer.sections("added_tokens")) {
    if (token.text("content") == text) return token.integer("id");
  }
  const Config vocabulary = tokenizer.section("model").section("vocab");
  return vocabulary.has(text) ? std::optional(vocabulary.integer(text)) : std::nullopt;
}

GenerationDefaults read_generation_defaults(const Config& config) {
  const auto within = [&](const char* key, double least, double most) -> std::optional<double> {
    if (!config.has(key)) return std::nullopt;
    const double value = config.number(key);
    if (value < least || value > most) config.refuse(key, fmt::format("a number from {} to {}", least, most));
    return value;
  };
  GenerationDefaults defaults;
  defaults.temperature = config.flag("do_sample", true) ? within("temperature", 0, 100) : 0.0;
  defaults.top_p = within("top_p", 0, 1);
  defaults.min_p = within("min_p", 0, 1);
  if (config.has("top_k")) defaults.top_k = std::max(config.integer("top_k"), 0);
  if (config.has("repetition_penalty")) defaults.repetition_penalty = config.positive("repetition_penalty");
  return defaults;
}

}  // namespace

Checkpoint::Checkpoint(const std::string& model) : Checkpoint(find_contents(model)) {}

Checkpoint::Checkpoint(const ModelPreview& preview)
    : Checkpoint(read_folder(preview.folder, preview.name,
                             [&](const std::string& shard) { return preview.shards.at(shard); })) {}

Checkpoint::Checkpoint(CheckpointContents contents)
    : contents_(std::make_unique<CheckpointContents>(std::move(contents))),
      config_(std::make_unique<Config>(contents_->config, "config.json")) {
  const Config tokenizer_config(contents_->tokenizer_config, "tokenizer_config.json");
  if (contents_->chat_template.empty()) contents_->chat_template = default_template(tokenizer_config);

  const Config generation(contents_->generation_config.value_or("{}"), "generation_config.json");
  generation_ = read_generation_defaults(generation);
  stop_ids_ = (generation.has("eos_token_id") ? generation : config_->text_model()).integers("eos_token_id");
  const std::optional<Token> eos = find_eos_token(tokenizer_config, contents_->tokenizer);
  if (eos && std::ranges::find(stop_ids_, *eos) == stop_ids_.end()) stop_ids_.push_back(*eos);
  // An id outside the vocabulary is never drawn.
  const int vocabulary = config_->text_model().integer("vocab_size", 0);
  std::erase_if(stop_ids_, [&](Token id) { return id < 0 || id >= vocabulary; });

  identity_ = hash_bytes(contents_->tokenizer, hash_bytes(contents_->config, contents_->tensors.hash()));
}

Checkpoint::~Checkpoint() = default;

const std::string& Checkpoint::name() const { return contents_->name; }
const std::string& Checkpoint::tokenizer_json() const { return contents_->tokenizer; }
const std::string& Checkpoint::tokenizer_config_json() const { return contents_->tokenizer_config; }
const std::string& Checkpoint::chat_template() const { return contents_->chat_template; }
TensorStore& Checkpoint::tensors() { return contents_->tensors; }

}  // namespace lockstep
