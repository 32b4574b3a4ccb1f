// The keys that describe the model.
#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "checkpoint/gguf/settings.h"

namespace lockstep {
namespace {

using KeyNames = std::pair<const char*, const char*>;  // in the file, and in config.json

constexpr std::array<KeyNames, 5> kGgufArchitectures = {{{"llama", "llama"},
                                                         {"qwen3", "qwen3"},
                                                         {"qwen35", "qwen3_5"},
                                                         {"qwen35moe", "qwen3_5_moe"},
                                                         {"qwen4exp", "qwen4_exp"}}};

constexpr int kMostGgufLayers = 4096;
constexpr int kPublishedIndexBlock = 4;

class ModelKeys {
 public:
  ModelKeys(const GgufFile& file, nlohmann::json& config)
      : file_(file), architecture_(gguf_architecture(file)), config_(config) {}

  void read(TensorStore& tensors) {
    config_["model_type"] = std::ranges::find(kGgufArchitectures, architecture_, &KeyNames::first)->second;
    config_["num_hidden_layers"] = gguf_trunk_layers(file_);
    config_["tie_word_embeddings"] = !tensors.has("output.weight");
    const Shape& embedding = tensors.take("token_embd.weight").shape;
    config_["vocab_size"] = embedding.empty() ? 0 : embedding.front();
    need({{"embedding_length", "hidden_size"},
          {"context_length", "max_position_embeddings"},
          {"attention.head_count", "num_attention_heads"}});
    config_["num_key_value_heads"] = size("attention.head_count_kv", size("attention.head_count"));
    config_["head_dim"] = size("attention.key_length", size("embedding_length") / size("attention.head_count"));
    config_["rms_norm_eps"] = file_.number(key("attention.layer_norm_rms_epsilon"));
    read_rotary_keys(tensors);
    read_feed_forward();
    if (architecture_ != "llama" && architecture_ != "qwen3") read_deltanet();
    if (architecture_ == "qwen4exp") read_flash_next();
  }

 private:
  [[nodiscard]] std::string key(std::string_view name) const { return fmt::format("{}.{}", architecture_, name); }

  [[nodiscard]] int64_t size(std::string_view name, std::optional<int64_t> fallback = {}) const {
    constexpr int64_t kMost = 1 << 24;
    const int64_t value = file_.integer(key(name), fallback);
    if (value < 1 || value > kMost) file_.refuse(key(name), fmt::format("an integer from 1 to {}", kMost));
    return value;
  }

  void need(std::initializer_list<KeyNames> sizes) {
    for (const auto& [name, field] : sizes) config_[field] = size(name);
  }

  void read_rotary_keys(TensorStore& tensors) {
    nlohmann::json& rope = config_["rope_parameters"] = nlohmann::json::object();
    const auto copy = [&](std::initializer_list<KeyNames> numbers) {
      for (const auto& [name, field] : numbers) {
        if (file_.has(key(name))) rope[field] = file_.number(key(name));
      }
    };
    copy({{"rope.freq_base", "rope_theta"}});
    const auto head = config_["head_dim"].get<int64_t>();
    const int64_t turned = size("rope.dimension_count", head);
    if (turned > head || turned % 2 != 0) file_.refuse(key("rope.dimension_count"), "whole pairs within a head");
    // A little more, so that its product with the width rounds down to the count.
    rope["partial_rotary_factor"] = std::min(1.0, (static_cast<double>(turned) + 0.25) / static_cast<double>(head));
    if (std::vector<int64_t> sections = file_.integers(key("rope.dimension_sections")); sections.size() >= 3)
      rope["mrope_section"] = {sections[0], sections[1], sections[2]};
    if (tensors.has("rope_freqs.weight")) rope["divisors"] = tensors.take_floats("rope_freqs.weight", {turned / 2});

    const std::string_view type = file_.text(key("rope.scaling.type"), "none");
    if (type == "none") return;
    if (type != "linear" && type != "yarn") file_.refuse(key("rope.scaling.type"), "none, linear or yarn");
    rope["rope_type"] = type;
    rope["factor"] = file_.number(key("rope.scaling.factor"));
    rope["original_max_position_embeddings"] = size("rope.scaling.original_context_length", size("context_length"));
    rope["truncate"] = file_.integer(key("rope.scaling.yarn_truncate"), 1) != 0;
    copy({{"rope.scaling.yarn_attn_factor", "attention_factor"},
          {"rope.scaling.yarn_beta_fast", "beta_fast"},
          {"rope.scaling.yarn_beta_slow", "beta_slow"}});
  }

  void read_feed_forward() {
    if (file_.integer(key("expert_count"), 0) == 0) return need({{"feed_forward_length", "intermediate_size"}});
    if (architecture_ != "qwen35moe" && architecture_ != "qwen4exp") file_.refuse(key("expert_count"), "no experts");
    need({{"expert_count", "num_experts"},
          {"expert_used_count", "num_experts_per_tok"},
          {"expert_feed_forward_length", "moe_intermediate_size"}});
    config_["shared_expert_intermediate_size"] = file_.integer(key("expert_shared_feed_forward_length"), 0);
    config_["norm_topk_prob"] = file_.integer(key("expert_weights_norm"), 1) != 0;
  }

  void read_deltanet() {
    need({{"ssm.group_count", "linear_num_key_heads"},
          {"ssm.time_step_rank", "linear_num_value_heads"},
          {"ssm.state_size", "linear_key_head_dim"},
          {"ssm.conv_kernel", "linear_conv_kernel_dim"}});
    config_["linear_value_head_dim"] = size("ssm.inner_size") / size("ssm.time_step_rank");
    if (size("ssm.time_step_rank") % size("ssm.group_count") != 0)
      file_.refuse(key("ssm.time_step_rank"), "a multiple of ssm.group_count");
    std::vector<int64_t> recurrent = file_.integers(key("attention.recurrent_layers"));
    if (recurrent.empty()) return void(config_["full_attention_interval"] = size("full_attention_interval", 4));
    if (std::ssize(recurrent) < gguf_trunk_layers(file_))
      file_.refuse(key("attention.recurrent_layers"), "one for each layer");
    recurrent.resize(gguf_trunk_layers(file_));
    for (const int64_t is_recurrent : recurrent)
      config_["layer_types"].push_back(is_recurrent != 0 ? "linear_attention" : "full_attention");
  }

  void read_flash_next() {
    config_["output_gate_type"] = "sigmoid";
    need({{"hyper_connection.count", "hc_count"},
          {"hyper_connection.low_rank", "hc_lowrank"},
          {"attention.indexer.head_count", "indexer_n_heads"},
          {"attention.indexer.key_length", "indexer_head_dim"},
          {"attention.indexer.top_k", "indexer_budget"}});
    // Some converters write 0 for every layer, though the indexer's tensors are there.
    std::vector<int64_t> blocks = file_.integers(key("attention.compress_ratios"));
    std::erase(blocks, 0);
    if (!blocks.empty() && std::ranges::count(blocks, blocks.front()) != std::ssize(blocks))
      file_.refuse(key("attention.compress_ratios"), "one size of block for all layers");
    config_["indexer_compress_ratio"] = blocks.empty() ? kPublishedIndexBlock : blocks.front();

    const std::vector<int64_t> layers = file_.integers(key("ple.layers"));
    if (layers.empty()) return;
    if (layers.size() > 1 || layers.front() < 0 || layers.front() >= gguf_trunk_layers(file_))
      file_.refuse(key("ple.layers"), "one layer of the trunk");
    config_["ple_layer_ids"] = {layers.front() + 1};
    need({{"ple.ngram_size", "ngram_size"},
          {"ple.heads_per_ngram", "heads_per_ngram"},
          {"ple.conv_kernel", "ple_conv_kernel_size"}});
    config_["eos_token_id"] = file_.integer(key("ple.eos_token_id"));
    const int64_t heads = std::min<int64_t>((size("ple.ngram_size") - 1) * size("ple.heads_per_ngram"), INT32_MAX);
    config_["ple_embed_dim"] = heads * size("embedding_length_per_layer_input");
  }

  const GgufFile& file_;
  std::string architecture_;
  nlohmann::json& config_;
};

}  // namespace

std::string gguf_architecture(const GgufFile& file) {
  std::string name(file.text("general.architecture"));
  if (name == "clip") fail("{} is a vision tower: name the model's file, and give this one with --mmproj", file.name());
  if (std::ranges::find(kGgufArchitectures, name, &KeyNames::first) == kGgufArchitectures.end())
    file.refuse("general.architecture", "llama, qwen3, qwen35, qwen35moe or qwen4exp");
  if (file.has_prefix("prism.hadamard.")) fail("{}: rotated weights (prism.hadamard) are not served", file.name());
  return name;
}

int gguf_trunk_layers(const GgufFile& file) {
  const std::string prefix = gguf_architecture(file) + ".";
  const int64_t blocks = file.integer(prefix + "block_count");
  const int64_t heads = file.integer(prefix + "nextn_predict_layers", 0);
  if (blocks > kMostGgufLayers || heads < 0 || blocks <= heads)
    file.refuse(prefix + "block_count", fmt::format("1 to {} layers besides nextn_predict_layers", kMostGgufLayers));
  return static_cast<int>(blocks - heads);
}

nlohmann::json read_gguf_config(const GgufFile& file, TensorStore& tensors) {
  nlohmann::json config;
  ModelKeys(file, config).read(tensors);
  return config;
}

}  // namespace lockstep
