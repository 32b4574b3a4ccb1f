#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/fingerprint.h"
#include "checkpoint/config.h"
#include "checkpoint/contents.h"
#include "checkpoint/formats/mlx.h"
#include "checkpoint/formats/mlx_lm_layout.h"
#include "checkpoint/formats/quantization_config.h"
#include "checkpoint/formats/safetensors.h"
#include "checkpoint/gguf/catalog.h"
#include "checkpoint/gguf/gguf.h"
#include "checkpoint/hub/hub.h"
#include "checkpoint/hub/hub_cache.h"
#include "checkpoint/integrity/file_hash.h"
#include "checkpoint/settings/tokenizer_files.h"
#include "checkpoint/synthetic/synthetic.h"

namespace lockstep {
namespace {

CheckpointContents read_folder(const std::filesystem::path& folder, std::string name, const StandIns& stand_ins = {}) {
  CheckpointContents contents;
  contents.name = std::move(name);
  contents.config = read_text(folder / "config.json");
  contents.generation_config = read_text_if_present(folder / "generation_config.json");
  read_tokenizer_files(folder, contents);
  if (Config(contents.config, "config.json").has("vision_config")) contents.processors = read_processor_files(folder);
  contents.tensors = read_folder_tensors(folder, contents.config, stand_ins);
  return contents;
}

CheckpointContents read_gguf_file(const std::filesystem::path& path, const GivenFiles& given) {
  return read_gguf(find_gguf_files(path), given, std::string(gguf_stem(path.filename().string())));
}

bool has_safetensors(const std::filesystem::path& folder) {
  return std::filesystem::exists(folder / kSingleShardFile) || std::filesystem::exists(folder / kShardIndexFile);
}

CheckpointContents find_contents(const std::string& model, const GivenFiles& given) {
  if (model.starts_with(kSyntheticPrefix)) return make_synthetic(model);
  std::error_code ignored;
  if (std::filesystem::is_directory(model, ignored)) {
    // The added slash makes "a/b", "a/b/" and "a/b/." end alike.
    const std::filesystem::path folder = std::filesystem::absolute(model + "/").lexically_normal().parent_path();
    const GgufCatalog catalog(has_safetensors(model) ? FileSizes() : list_gguf_files(model));
    if (catalog.models.empty()) return read_folder(model, folder.filename());
    return read_gguf_file(std::filesystem::path(model) / catalog.choose("", model, "Name one's file").files.front(),
                          given);
  }
  if (std::filesystem::exists(model, ignored)) {
    if (is_gguf_name(model) || map_file(model).text().starts_with("GGUF")) return read_gguf_file(model, given);
    fail("{} is a file, but no GGUF file; name the folder that holds config.json", model);
  }
  if (!parse_hub_name(model))
    fail("{}: no such {}, and not a hub name (OWNER/NAME)", model, is_gguf_name(model) ? "file" : "folder");
  const HubModel found = find_or_pull_model(model);
  return found.gguf ? read_gguf(*found.gguf, given, model) : read_folder(found.snapshot, model);
}

CheckpointContents read_preview(const ModelPreview& preview, const GivenFiles& given) {
  if (!preview.model.gguf) return read_folder(preview.model.snapshot, preview.name, preview.shards);
  CheckpointContents contents =
      read_gguf(*preview.model.gguf, given, preview.name, [&](const std::filesystem::path& path) {
        return preview.shards.contains(path) ? preview.shards.at(path) : map_file(path);
      });
  contents.tensors.set_headers_only();
  return contents;
}

CheckpointContents with_files_used(CheckpointContents contents, const GivenFiles& given) {
  if (!contents.is_gguf && !(given.head.empty() && given.tower.empty()))
    fail("--draft-model and --mmproj go with a GGUF model, which {} is not", contents.name);
  return contents;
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

}  // namespace

TensorStore read_folder_tensors(const std::filesystem::path& folder, const std::string& config,
                                const StandIns& stand_ins) {
  ShardMapper map;
  if (!stand_ins.empty()) map = [&](const std::string& shard) { return stand_ins.at(folder / shard); };
  if (is_exl3(Config(config, "config.json"))) {
    std::vector<std::string> names = stand_ins.empty() ? safetensors_files(folder) : std::vector<std::string>();
    for (const auto& stand_in : stand_ins) names.push_back(stand_in.first.filename());
    return open_safetensors(folder, names, map);
  }
  TensorStore tensors = open_safetensors(folder, map);
  undo_mlx_names(tensors);
  // It says which shard a tensor is taken from, so it counts towards the identity.
  if (std::filesystem::exists(folder / kShardIndexFile)) tensors.keep(map_file(folder / kShardIndexFile));
  return tensors;
}

Checkpoint::Checkpoint(const std::string& model, const GivenFiles& given)
    : Checkpoint(with_files_used(find_contents(model, given), given)) {}

Checkpoint::Checkpoint(const ModelPreview& preview, const GivenFiles& given)
    : Checkpoint(with_files_used(read_preview(preview, given), given)) {}

Checkpoint::Checkpoint(CheckpointContents contents)
    : contents_(std::make_unique<CheckpointContents>(std::move(contents))),
      config_(std::make_unique<Config>(contents_->config, contents_->config_name)) {
  const Config tokenizer_config(contents_->tokenizer_config, "tokenizer_config.json");
  apply_quantization_config(contents_->tensors, *config_);
  undo_mlx_lm_layout(contents_->tensors, *config_);

  const Config generation(contents_->generation_config.value_or("{}"), "generation_config.json");
  const int vocabulary = config_->text_model().integer("vocab_size", 0);
  generation_ = read_generation_defaults(generation, vocabulary);
  stop_ids_ = (generation.has("eos_token_id") ? generation : config_->text_model()).integers("eos_token_id");
  const std::optional<Token> eos = find_eos_token(tokenizer_config, contents_->tokenizer);
  if (eos && std::ranges::find(stop_ids_, *eos) == stop_ids_.end()) stop_ids_.push_back(*eos);
  // An id outside the vocabulary is never drawn.
  std::erase_if(stop_ids_, [&](Token id) { return id < 0 || id >= vocabulary; });
}

Checkpoint::~Checkpoint() = default;

std::string Checkpoint::identity() const {
  const CheckpointContents& all = *contents_;
  const std::string generation = all.generation_config.value_or("");
  return identity_with(
      {&all.config, &generation, &all.tokenizer, &all.tokenizer_config, &all.chat_template, &all.tool_template});
}

std::string Checkpoint::weights_identity() const { return identity_with({&contents_->config}); }

std::string Checkpoint::identity_with(std::initializer_list<const std::string*> texts) const {
  const CheckpointContents& all = *contents_;
  const std::vector<MappedFiles::File*> files = files_behind(all.tensors.memory());
  // Generated weights follow from the name.
  std::string parts = files.empty() ? fmt::format("{} {}", all.name, all.tensors.hash()) : hash_files(files);
  for (const std::string* text : texts) parts += sha256_hex(*text);
  // The MTP layer decides no token.
  for (MappedFiles::File* file : files_behind(all.head_memory)) expect_unchanged(*file);
  if (!all.tower_memory.empty()) parts += hash_files(files_behind(all.tower_memory));
  if (picture_rows() > 0) parts += fmt::format("{} {}", picture_rows(), all.processors);
  return sha256_hex(parts);
}

int Checkpoint::picture_rows() const {
  if (most_picture_rows_ == 0 || !config_->has("vision_config") || config_->flag("language_model_only", false))
    return 0;
  return static_cast<int>(size_rules().image.most / kRowPixels);
}

SizeRules Checkpoint::size_rules() const {
  return read_size_rules(Config(contents_->processors, "preprocessor_config.json"), most_picture_rows_);
}

const std::string& Checkpoint::name() const { return contents_->name; }
bool Checkpoint::is_gguf() const { return contents_->is_gguf; }
const std::string& Checkpoint::tokenizer_json() const { return contents_->tokenizer; }
const std::string& Checkpoint::tokenizer_config_json() const { return contents_->tokenizer_config; }
const std::string& Checkpoint::chat_template() const { return contents_->chat_template; }
const std::string& Checkpoint::tool_template() const { return contents_->tool_template; }
TensorStore& Checkpoint::tensors() { return contents_->tensors; }

void Checkpoint::replace_template(std::string text) {
  contents_->chat_template = std::move(text);
  contents_->tool_template.clear();
  contents_->is_template_given = true;
}

}  // namespace lockstep
