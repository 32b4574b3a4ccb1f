// The head agrees with the trunk by construction. The embedding has a deviation of 1 and matrices one of
// 1 / sqrt(inputs), while each block's output is multiplied by `scale`. The head's fc_embedding is the identity, its
// fc_hidden is small, and its final mixer is the trunk's. So both hand lm_head nearly the same vector, the embedding
// of the same token, and `scale` sets how often their draws differ.
#include "checkpoint/synthetic/synthetic.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/error.h"
#include "checkpoint/synthetic/synthetic_tensors.h"
#include "checkpoint/synthetic/synthetic_text.h"

namespace lockstep {
namespace {

constexpr std::string_view kSyntheticModel = "flash-next-fp4";

// The published sizes.
constexpr int kVocabulary = 248320;
constexpr int kWidth = 2560;
constexpr int kLayers = 48;
constexpr int kAttentionInterval = 4;
constexpr int kStreams = 4;
constexpr int kStreamsWidth = kStreams * kWidth;
constexpr int kMixerRank = 320;
constexpr int kKeyHeads = 16;
constexpr int kValueHeads = 48;
constexpr int kDeltaWidth = 128;
constexpr int kTaps = 4;
constexpr int kQueryHeads = 24;
constexpr int kKvHeads = 2;
constexpr int kHeadWidth = 256;
constexpr int kIndexHeads = 4;
constexpr int kIndexWidth = 128;
constexpr int kExperts = 512;
constexpr int kChosenExperts = 10;
constexpr int kExpertWidth = 640;
constexpr int kNgramLayer = 1;
constexpr int kNgramHeads = 16;
constexpr int kTableShards = 128;
constexpr int kTowerWidth = 1152;
constexpr int kTowerBlocks = 27;
constexpr int kTowerInner = 4304;
constexpr int kTowerPlaces = 2304;

// The table is cut to 3.9 GiB at full depth, still far beyond any cache, and shrinks with the depth.
constexpr int kShardRowsPerLayer = 7560;
// The final mixer halves the streams, so logits get a deviation of 12. Ids that a draft vocabulary may leave out get 6.
constexpr double kLogitGain = 24;
constexpr int kLikelyIds = 65536;
constexpr double kNormDeviation = 0.01;
// At the default scale this puts the head's vector 0.115 of its length from the trunk's. Their best of 65,536 ids is
// then the same 74 times in 100, which makes 2.7 tokens a round with three drafts.
constexpr double kDeltaNetGain = 1.27;

enum class SyntheticFormat : uint8_t { kFp4Local, kFp8, kMlx4, kQ4k, kIq3, kExl3 };

struct SyntheticOptions {
  SyntheticFormat format = SyntheticFormat::kFp4Local;
  double scale = 0.03;
  int layers = kLayers;
  int experts = kExperts;
  bool skews_routing = false;

  [[nodiscard]] int tower_blocks() const { return ceil_div(kTowerBlocks * layers, kLayers); }
};

template <typename Number>
Number parse_synthetic_value(std::string_view key, std::string_view text, Number least, Number most) {
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || !(value >= least && value <= most)) {
    fail("synthetic option {}: expected a number from {} to {}, found \"{}\"", key, least, most, text);
  }
  return value;
}

SyntheticFormat parse_synthetic_format(std::string_view text) {
  if (text == "fp8") return SyntheticFormat::kFp8;
  if (text == "mlx4") return SyntheticFormat::kMlx4;
  if (text == "q4_k") return SyntheticFormat::kQ4k;
  if (text == "iq3") return SyntheticFormat::kIq3;
  if (text == "exl3") return SyntheticFormat::kExl3;
  if (text != "fp4-local")
    fail("synthetic option format: expected fp4-local, fp8, mlx4, q4_k, iq3 or exl3, found \"{}\"", text);
  return SyntheticFormat::kFp4Local;
}

SyntheticOptions parse_synthetic_name(std::string_view name) {
  std::string_view rest = name.substr(kSyntheticPrefix.size());
  if (rest.substr(0, rest.find(',')) != kSyntheticModel) {
    fail("{}: unknown synthetic model; there is {}{}", name, kSyntheticPrefix, kSyntheticModel);
  }
  SyntheticOptions options;
  while (rest.find(',') != std::string_view::npos) {
    rest.remove_prefix(rest.find(',') + 1);
    const std::string_view option = rest.substr(0, rest.find(','));
    const std::string_view key = option.substr(0, option.find('='));
    const std::string_view value = option.substr(std::min(key.size() + 1, option.size()));
    if (key == "scale") {
      options.scale = parse_synthetic_value(key, value, 0.0001, 10.0);
    } else if (key == "layers") {
      options.layers = parse_synthetic_value(key, value, 1, kLayers);
    } else if (key == "experts") {
      options.experts = parse_synthetic_value(key, value, kChosenExperts, kExperts);
    } else if (key == "format") {
      options.format = parse_synthetic_format(value);
    } else if (key == "routing") {
      if (value != "even" && value != "real")
        fail("synthetic option routing: expected even or real, found \"{}\"", value);
      options.skews_routing = value == "real";
    } else {
      fail("{}: unknown option \"{}\"; there are scale, layers, experts, format and routing", name, key);
    }
  }
  return options;
}

std::string synthetic_config(const SyntheticOptions& options) {
  std::string text = fmt::format(R"("output_gate_type": "sigmoid", "rms_norm_eps": 1e-06, "ple_layer_ids": [{}],
    "rope_parameters": {{"partial_rotary_factor": 0.25, "rope_theta": 10000000}}, "synthetic_scale": {})",
                                 options.layers > kNgramLayer ? std::to_string(kNgramLayer + 1) : "", options.scale);
  const std::initializer_list<std::pair<const char*, int>> sizes = {{"vocab_size", kVocabulary},
                                                                    {"eos_token_id", kSyntheticEndOfText},
                                                                    {"max_position_embeddings", 262144},
                                                                    {"hidden_size", kWidth},
                                                                    {"num_hidden_layers", options.layers},
                                                                    {"full_attention_interval", kAttentionInterval},
                                                                    {"hc_count", kStreams},
                                                                    {"hc_lowrank", kMixerRank},
                                                                    {"linear_num_key_heads", kKeyHeads},
                                                                    {"linear_num_value_heads", kValueHeads},
                                                                    {"linear_key_head_dim", kDeltaWidth},
                                                                    {"linear_value_head_dim", kDeltaWidth},
                                                                    {"num_attention_heads", kQueryHeads},
                                                                    {"num_key_value_heads", kKvHeads},
                                                                    {"head_dim", kHeadWidth},
                                                                    {"indexer_n_heads", kIndexHeads},
                                                                    {"indexer_head_dim", kIndexWidth},
                                                                    {"indexer_compress_ratio", 4},
                                                                    {"indexer_budget", 2048},
                                                                    {"num_experts", options.experts},
                                                                    {"num_experts_per_tok", kChosenExperts},
                                                                    {"moe_intermediate_size", kExpertWidth},
                                                                    {"shared_expert_intermediate_size", kExpertWidth},
                                                                    {"ngram_size", 3},
                                                                    {"heads_per_ngram", kNgramHeads / 2},
                                                                    {"ple_embed_dim", kWidth}};
  if (options.skews_routing) text += R"(, "synthetic_routing": "real")";
  for (const auto& [key, value] : sizes) text += fmt::format(R"(, "{}": {})", key, value);
  return fmt::format(R"({{"model_type": "qwen4_exp", "tie_word_embeddings": false, "text_config": {{{}}},
    "vision_config": {{"depth": {}, "hidden_size": {}, "num_heads": 16, "intermediate_size": {}}}}})",
                     text, options.tower_blocks(), kTowerWidth, kTowerInner);
}

class FlashNextRecipes {
 public:
  FlashNextRecipes(TensorStore& store, const SyntheticOptions& options) : out_(store), options_(options) {}

  void add_trunk() {
    const std::string model = "model.language_model.";
    out_.normal(model + "embed_tokens.weight", kBf16, {kVocabulary, kWidth}, 1);
    Recipe lm_head = normal_recipe("lm_head", kBf16, kLogitGain / std::sqrt(kWidth));
    lm_head.tail_start = uint64_t{kLikelyIds} * kWidth;
    lm_head.tail_deviation = lm_head.deviation / 2;
    out_.add("lm_head.weight", kBf16, {kVocabulary, kWidth}, lm_head);
    for (int index = 0; index < options_.layers; ++index) {
      const std::string layer = fmt::format("{}layers.{}.", model, index);
      if (index == kNgramLayer) add_ngram(layer + "ple.");
      add_layer(layer, (index + 1) % kAttentionInterval == 0);
    }
    add_mix(model + "hyper_connection_mixer.", "final mixer");
  }

  void add_head() {
    in_trunk_ = false;
    out_.add("mtp.fc_embedding.weight", kBf16, {kWidth, kWidth},
             {.kind = Recipe::Kind::kIdentityBf16, .mean = 1, .period = kWidth});
    add_bf16("mtp.fc_hidden", kWidth, kWidth, options_.scale);
    add_norm("mtp.pre_fc_norm_embedding", kWidth);
    add_norm("mtp.pre_fc_norm_hidden", kStreamsWidth);
    add_layer("mtp.layers.0.", true);
    add_mix("mtp.hyper_connection_mixer.", "final mixer");
  }

  // Its rows are about as large as the embedding's. Only FP4-Local quantizes it.
  void add_tower() {
    const std::string tower = "model.visual.";
    const auto add_linear = [&](const std::string& part, int rows, int columns) {
      const std::string module = tower + part;
      out_.normal(module + ".bias", kBf16, {rows}, kNormDeviation);
      if (options_.format != SyntheticFormat::kFp4Local || part.starts_with("patch"))
        return add_bf16(module, rows, columns);
      if (part.find(".attn.") != std::string::npos) return out_.mxfp8(module, rows, columns, 1 / std::sqrt(columns));
      out_.nvfp4(module, rows, columns, false);
      out_.nvfp4_global_scale(module, 1 / std::sqrt(columns));
    };
    const auto add_layer_norm = [&](const std::string& part) {
      out_.normal(tower + part + ".weight", kBf16, {kTowerWidth}, kNormDeviation, 1);
      out_.normal(tower + part + ".bias", kBf16, {kTowerWidth}, kNormDeviation);
    };
    add_linear("patch_embed.proj", kTowerWidth, 1536);
    out_.normal(tower + "pos_embed.weight", kBf16, {kTowerPlaces, kTowerWidth}, 0.5);
    for (int index = 0; index < options_.tower_blocks(); ++index) {
      const std::string block = fmt::format("blocks.{}.", index);
      for (const char* norm : {"norm1", "norm2"}) add_layer_norm(block + norm);
      add_linear(block + "attn.qkv", 3 * kTowerWidth, kTowerWidth);
      add_linear(block + "attn.proj", kTowerWidth, kTowerWidth);
      add_linear(block + "mlp.linear_fc1", kTowerInner, kTowerWidth);
      add_linear(block + "mlp.linear_fc2", kTowerWidth, kTowerInner);
    }
    add_layer_norm("merger.norm");
    add_linear("merger.linear_fc1", 4 * kTowerWidth, 4 * kTowerWidth);
    add_linear("merger.linear_fc2", kWidth, 4 * kTowerWidth);
  }

 private:
  static constexpr ElementType kBf16 = ElementType::kBf16;

  void add_norm(const std::string& module, int width, ElementType type = kBf16) {
    out_.normal(module + ".weight", type, {width}, kNormDeviation);
  }

  void add_bf16(const std::string& module, int rows, int columns, double gain = 1) {
    out_.normal(module + ".weight", kBf16, {rows, columns}, gain / std::sqrt(columns));
  }

  [[nodiscard]] bool is(SyntheticFormat format) const { return options_.format == format; }
  [[nodiscard]] bool is_gguf() const { return is(SyntheticFormat::kQ4k) || is(SyntheticFormat::kIq3); }

  // A matrix that only MLX's and GGUF's quantizers touch. Those with the same `seed` hold the same values.
  void add_small(const std::string& module, const std::string& seed, int rows, int columns, double gain = 1) {
    const double deviation = gain / std::sqrt(columns);
    if (is(SyntheticFormat::kMlx4)) return out_.affine4(module, seed, rows, columns, deviation);
    if (is_gguf() && rows > 1) return out_.blocks(module, seed, "Q8_0", rows, columns, deviation);
    out_.add(module + ".weight", kBf16, {rows, columns}, normal_recipe(seed + ".weight", kBf16, deviation));
  }

  void add_dense(const std::string& module, int rows, int columns, double gain = 1) {
    const double deviation = gain / std::sqrt(columns);
    const bool is_indexer = module.ends_with("index_qk_proj");
    if (is_gguf() && is_indexer) return add_bf16(module, rows, columns, gain);
    if (is(SyntheticFormat::kExl3) && rows % kTurnedValues == 0)
      return out_.trellis(module, is_indexer ? 3 : 5, rows, columns, deviation);
    if (!in_trunk_ || !is(SyntheticFormat::kFp4Local)) return add_small(module, module, rows, columns, gain);
    out_.mxfp8(module, rows, columns, deviation);
  }

  // Rows of 640 cannot hold GGUF's blocks of 256.
  void add_expert_matrix(const std::string& module, int rows, int columns, double gain = 1) {
    const double deviation = gain / std::sqrt(columns);
    if (is(SyntheticFormat::kMlx4)) return out_.affine4(module, module, rows, columns, deviation);
    if (is(SyntheticFormat::kQ4k))
      return out_.blocks(module, module, columns == kWidth ? "Q4_K" : "Q5_1", rows, columns, deviation);
    if (is(SyntheticFormat::kIq3))
      return out_.blocks(module, module, columns == kWidth ? "IQ3_S" : "IQ4_NL", rows, columns, deviation);
    if (is(SyntheticFormat::kExl3)) return out_.trellis(module, 3, rows, columns, deviation);
    if (options_.format == SyntheticFormat::kFp8) return out_.block_fp8(module, rows, columns, deviation);
    out_.nvfp4(module, rows, columns, in_trunk_);
    out_.nvfp4_global_scale(module, deviation);
  }

  // Mixers with the same `seed` hold the same values.
  void add_mix(const std::string& prefix, const std::string& seed) {
    const ElementType type = in_trunk_ ? ElementType::kF32 : kBf16;
    out_.add(prefix + "hc_norm.weight", type, {kStreamsWidth},
             normal_recipe(seed + "hc_norm.weight", type, kNormDeviation));
    add_small(prefix + "input_mix_weight_down", seed + "input_mix_weight_down", kMixerRank, kStreamsWidth);
    add_small(prefix + "input_mix_weight_up", seed + "input_mix_weight_up", kStreamsWidth, kMixerRank);
  }

  void add_layer(const std::string& prefix, bool attention) {
    for (const char* connection : {"attn_hyper_connection.", "mlp_hyper_connection."}) {
      add_mix(prefix + connection, prefix + connection);
      const std::string inject = prefix + connection + "block_inject_weight";
      add_small(inject, inject, kStreams, kStreamsWidth);
    }
    attention ? add_attention(prefix + "self_attn.") : add_deltanet(prefix + "linear_attn.");
    add_experts(prefix + "mlp.");
  }

  // These blocks make nine tenths of the difference between trunk and head. Their norm carries `scale`, since MXFP8
  // would round it.
  void add_deltanet(const std::string& prefix) {
    constexpr int kValues = kValueHeads * kDeltaWidth;
    constexpr int kChannels = 2 * kKeyHeads * kDeltaWidth + kValues;
    add_dense(prefix + "in_proj_qkv", kChannels, kWidth);
    add_dense(prefix + "in_proj_z", kValues, kWidth);
    add_dense(prefix + "in_proj_a", kValueHeads, kWidth);
    add_dense(prefix + "in_proj_b", kValueHeads, kWidth);
    add_dense(prefix + "out_proj", kWidth, kValues);
    out_.normal(prefix + "conv1d.weight", kBf16, {kChannels, 1, kTaps}, 1 / std::sqrt(kTaps));
    // Heads remember from a few tokens to a few hundred.
    out_.normal(prefix + "A_log", kBf16, {kValueHeads}, 0.5);
    out_.normal(prefix + "dt_bias", kBf16, {kValueHeads}, 1, -3);
    const double gain = kDeltaNetGain * options_.scale;
    out_.normal(prefix + "norm.weight", kBf16, {kDeltaWidth}, kNormDeviation * gain, gain);
  }

  void add_attention(const std::string& prefix) {
    add_dense(prefix + "q_proj", 2 * kQueryHeads * kHeadWidth, kWidth);
    add_dense(prefix + "k_proj", kKvHeads * kHeadWidth, kWidth);
    add_dense(prefix + "v_proj", kKvHeads * kHeadWidth, kWidth);
    add_dense(prefix + "o_proj", kWidth, kQueryHeads * kHeadWidth, options_.scale);
    add_dense(prefix + "indexer.index_qk_proj", (kIndexHeads + 1) * kIndexWidth, kWidth);
    for (const char* norm : {"q_norm", "k_norm"}) add_norm(prefix + norm, kHeadWidth);
    for (const char* norm : {"indexer.q_layernorm", "indexer.k_layernorm"}) add_norm(prefix + norm, kIndexWidth);
  }

  void add_experts(const std::string& prefix) {
    Recipe router = normal_recipe(prefix + "gate.weight", kBf16, 1 / std::sqrt(kWidth));
    if (options_.skews_routing) {
      router.kind = Recipe::Kind::kSkewedBf16;
      router.period = kWidth;
      router.rows = options_.experts;
    }
    out_.add(prefix + "gate.weight", kBf16, {options_.experts, kWidth}, router);
    for (int index = 0; index < options_.experts; ++index) {
      const std::string expert = fmt::format("{}experts.{}.", prefix, index);
      add_expert_matrix(expert + "gate_proj", kExpertWidth, kWidth);
      add_expert_matrix(expert + "up_proj", kExpertWidth, kWidth);
      add_expert_matrix(expert + "down_proj", kWidth, kExpertWidth, options_.scale);
    }
    add_small(prefix + "shared_expert_gate", prefix + "shared_expert_gate", 1, kWidth);
    add_dense(prefix + "shared_expert.gate_proj", kExpertWidth, kWidth);
    add_dense(prefix + "shared_expert.up_proj", kExpertWidth, kWidth);
    add_dense(prefix + "shared_expert.down_proj", kWidth, kExpertWidth, options_.scale);
  }

  void add_ngram(const std::string& prefix) {
    add_bf16(prefix + "key_proj", kStreamsWidth, kWidth);
    add_bf16(prefix + "value_proj", kWidth, kWidth, options_.scale);
    out_.normal(prefix + "conv1d.weight", kBf16, {kStreamsWidth, 1, kTaps}, options_.scale / std::sqrt(kTaps));
    for (const char* norm : {"norm_key", "norm_query", "norm_conv"})
      add_norm(prefix + norm, kStreamsWidth, ElementType::kF32);

    const std::string embedding = prefix + "ple_embedding.";
    const int shard_rows = kShardRowsPerLayer * options_.layers;
    const int64_t head_rows = int64_t{shard_rows} * kTableShards / kNgramHeads;
    std::vector<int64_t> sizes;
    std::vector<int64_t> offsets;
    for (int64_t head = 0; head < kNgramHeads; ++head) {
      sizes.push_back(head_rows - 2 * head - 1);
      offsets.push_back(head * head_rows);
    }
    out_.integers(embedding + "layer_multipliers", {23'456'789'012'347, 31'415'926'535'899, 16'180'339'887'499});
    out_.integers(embedding + "ngram_heads_vocab_sizes", sizes);
    out_.integers(embedding + "ngram_heads_offsets", offsets);
    for (int shard = 0; shard < kTableShards; ++shard) {
      out_.nvfp4(fmt::format("{}ngram_embedding.shard_{}", embedding, shard), shard_rows, kWidth / kNgramHeads, false);
    }
    out_.nvfp4_global_scale(embedding + "ngram_embedding", 1);
  }

  RecipeWriter out_;
  SyntheticOptions options_;
  bool in_trunk_ = true;  // the head's dense matrices are BF16, and its experts' scales are plain
};

}  // namespace

CheckpointContents make_synthetic(const std::string& name) {
  const SyntheticOptions options = parse_synthetic_name(name);
  CheckpointContents contents;
  contents.name = name;
  contents.config = synthetic_config(options);
  add_synthetic_text(contents);
  FlashNextRecipes recipes(contents.tensors, options);
  recipes.add_trunk();
  recipes.add_head();
  recipes.add_tower();
  return contents;
}

}  // namespace lockstep
