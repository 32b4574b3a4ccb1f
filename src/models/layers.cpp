#include "models/layers.h"

#include "base/error.h"
#include "models/rotary.h"

namespace lockstep {
namespace {

void expect_multiple(const Config& config, const char* key, int value, const char* divisor_key, int divisor) {
  if (value % divisor != 0) config.refuse(key, fmt::format("a multiple of {} ({})", divisor_key, divisor));
}

DeltaNet deltanet_shape(const Config& config) {
  DeltaNet core;
  core.key_heads = config.count("linear_num_key_heads");
  core.value_heads = config.count("linear_num_value_heads");
  core.key_width = config.count("linear_key_head_dim");
  core.value_width = config.count("linear_value_head_dim");
  expect_multiple(config, "linear_num_value_heads", core.value_heads, "linear_num_key_heads", core.key_heads);
  if (config.size("linear_conv_kernel_dim", kConvolutionTaps) != kConvolutionTaps) {
    config.refuse("linear_conv_kernel_dim", std::to_string(kConvolutionTaps));
  }
  const std::string gate = config.text("output_gate_type", "silu");
  if (gate != "sigmoid" && gate != "silu" && gate != "swish")
    config.refuse("output_gate_type", "sigmoid, silu or swish");
  core.sigmoid_gate = gate == "sigmoid";
  return core;
}

Attention attention_shape(const Config& config, AttentionKind kind) {
  Attention core;
  core.query_heads = config.count("num_attention_heads");
  core.kv_heads = config.count("num_key_value_heads", core.query_heads);
  core.head_width = config.count("head_dim", config.size("hidden_size") / core.query_heads);
  core.gated = kind.gated;
  expect_multiple(config, "num_attention_heads", core.query_heads, "num_key_value_heads", core.kv_heads);
  if (config.flag("attention_bias", false)) config.refuse("attention_bias", "false");
  if (config.flag("use_sliding_window", false)) config.refuse("use_sliding_window", "false");
  if (!kind.indexed) return core;
  core.index_heads = config.count("indexer_n_heads");
  core.index_width = config.count("indexer_head_dim");
  core.index_block = config.count("indexer_compress_ratio");
  core.index_budget = config.size("indexer_budget");
  if (config.size("indexer_kv_heads", 1) != 1) config.refuse("indexer_kv_heads", "1");
  if (kPageTokens % core.index_block != 0)
    config.refuse("indexer_compress_ratio", fmt::format("a divisor of {}", kPageTokens));
  expect_multiple(config, "indexer_budget", core.index_budget, "indexer_compress_ratio", core.index_block);
  return core;
}

Mlp load_mlp(WeightLoader& loader, const std::string& prefix, int inner) {
  const int width = loader.config().size("hidden_size");
  const std::vector<WeightLoader::Part> gate_up = {{prefix + "gate_proj", inner}, {prefix + "up_proj", inner}};
  const std::vector<WeightLoader::Part> down = {{prefix + "down_proj", width}};
  return {loader.stack(gate_up, width, {MatrixLayout::Kind::kGated}), loader.stack(down, inner),
          loader.adaptable(gate_up, width), loader.adaptable(down, inner)};
}

// Experts come stacked into three modules, fused into two tensors, or one by one.
Mlp load_expert_banks(WeightLoader& loader, const std::string& mlp, int experts) {
  const int width = loader.config().size("hidden_size");
  const int inner = loader.config().size("moe_intermediate_size");
  const MatrixLayout gated{.kind = MatrixLayout::Kind::kGated, .experts = experts};
  const MatrixLayout stacked{.experts = experts};
  TensorStore& tensors = loader.tensors();
  if (const std::string stack = mlp + "switch_mlp.";
      has_matrix(tensors, stack + "gate_proj") || has_matrix(tensors, stack + "down_proj")) {
    const std::vector<MatrixSource> gates = take_stacked_matrices(tensors, stack + "gate_proj", experts, inner, width);
    const std::vector<MatrixSource> ups = take_stacked_matrices(tensors, stack + "up_proj", experts, inner, width);
    std::vector<MatrixSource> pairs;
    for (int index = 0; index < experts; ++index) pairs.insert(pairs.end(), {gates[index], ups[index]});
    return {loader.load(pairs, gated),
            loader.load(take_stacked_matrices(tensors, stack + "down_proj", experts, width, inner), stacked)};
  }
  const std::string prefix = mlp + "experts.";
  if (tensors.has(prefix + "gate_up_proj") || tensors.has(prefix + "down_proj")) {
    return {loader.load(take_fused_matrices(tensors, prefix + "gate_up_proj", experts, 2, inner, width), gated),
            loader.load(take_fused_matrices(tensors, prefix + "down_proj", experts, 1, width, inner), stacked)};
  }
  std::vector<WeightLoader::Part> gate_up;
  std::vector<WeightLoader::Part> down;
  for (int index = 0; index < experts; ++index) {
    const std::string expert = prefix + std::to_string(index);
    gate_up.push_back({expert + ".gate_proj", inner});
    gate_up.push_back({expert + ".up_proj", inner});
    down.push_back({expert + ".down_proj", width});
  }
  return {loader.stack(gate_up, width, gated), loader.stack(down, inner, stacked)};
}

Experts load_experts(WeightLoader& loader, const std::string& prefix) {
  const Config& config = loader.config();
  Experts experts;
  experts.count = config.count("num_experts");
  experts.chosen = config.count("num_experts_per_tok", {}, experts.count);
  experts.notes = loader.give_route_notes(experts.chosen);
  experts.normalize = config.flag("norm_topk_prob", true);
  std::vector<WeightLoader::Part> router = {{prefix + "gate", experts.count}};
  if (config.integer("shared_expert_intermediate_size", 0) != 0) {
    router.push_back({prefix + "shared_expert_gate", 1});
    experts.shared = load_mlp(loader, prefix + "shared_expert.", config.size("shared_expert_intermediate_size"));
  }
  experts.router = loader.stack(router, config.size("hidden_size"));
  experts.routed = load_expert_banks(loader, prefix, experts.count);
  if (const auto& cache = loader.survey().info.expert_cache) cache->set_router(*experts.router);
  return experts;
}

}  // namespace

void Projection::forward(Ops& ops, const Batch& batch, RowsView in, RowsView out) const {
  ops.run(op::Linear{*matrix_, in, out});
  if (adaptation_->applies(batch)) ops.run(op::Adapt{*adaptation_, batch, in, out});
}

Mixer::Mixer(std::variant<DeltaNet, Attention> core, Projection in_proj, Projection out_proj, MixerScratch& scratch)
    : core_(std::move(core)), in_proj_(std::move(in_proj)), out_proj_(std::move(out_proj)), scratch_(&scratch) {
  scratch.projected.fit(in_proj_.matrix().outputs());
  scratch.heads.fit(out_proj_.matrix().inputs());
}

Mixer Mixer::deltanet(WeightLoader& loader, const std::string& layer, MixerScratch& scratch) {
  const std::string prefix = layer + "linear_attn.";
  const int width = loader.config().size("hidden_size");
  DeltaNet core = deltanet_shape(loader.config());
  const int values = core.value_heads * core.value_width;
  const int channels = 2 * core.key_heads * core.key_width + values;
  Projection in_proj(loader,
                     {{prefix + "in_proj_qkv", channels},
                      {prefix + "in_proj_z", values},
                      {prefix + "in_proj_a", core.value_heads},
                      {prefix + "in_proj_b", core.value_heads}},
                     width);
  core.convolution = loader.vector(prefix + "conv1d.weight", {channels, 1, kConvolutionTaps});
  core.a_log = loader.vector(prefix + "A_log", {core.value_heads});
  core.dt_bias = loader.vector(prefix + "dt_bias", {core.value_heads});
  core.norm = loader.norm(prefix + "norm", core.value_width, 0);
  const Tensor* out_proj = loader.tensors().find(prefix + "out_proj.weight");
  core.deals_heads = out_proj != nullptr && out_proj->has_dealt_heads;
  const RowOrder heads{0, core.deals_heads ? core.key_heads : 1, core.value_heads / core.key_heads, core.value_width};
  loader.give_lane_memory(core);
  return {std::move(core), std::move(in_proj), {loader, {{prefix + "out_proj", width}}, values, heads}, scratch};
}

Mixer Mixer::attention(WeightLoader& loader, const std::string& layer, MixerScratch& scratch, AttentionKind kind) {
  const std::string prefix = layer + "self_attn.";
  const int width = loader.config().size("hidden_size");
  Attention core = attention_shape(loader.config(), kind);
  const int queries = core.query_heads * core.head_width;
  const int keys = core.kv_heads * core.head_width;
  std::vector<WeightLoader::Part> parts = {
      {prefix + "q_proj", queries * (kind.gated ? 2 : 1)}, {prefix + "k_proj", keys}, {prefix + "v_proj", keys}};
  const Rotary rotary = read_rotary(loader.config(), core.head_width);
  core.rotary_width = 2 * static_cast<int>(rotary.frequencies.size());
  core.frequencies = loader.load(rotary.frequencies);
  core.rotary_scale = rotary.scale;
  core.spatial = rotary.spatial;
  if (kind.normed) {
    core.query_norm = loader.norm(prefix + "q_norm", core.head_width);
    core.key_norm = loader.norm(prefix + "k_norm", core.head_width);
  }
  if (kind.indexed) {
    if (core.index_width < core.rotary_width) {
      loader.config().refuse("indexer_head_dim",
                             fmt::format("at least the {} values that are rotated", core.rotary_width));
    }
    parts.push_back({prefix + "indexer.index_qk_proj", (core.index_heads + 1) * core.index_width});
    core.index_query_norm = loader.norm(prefix + "indexer.q_layernorm", core.index_width);
    core.index_key_norm = loader.norm(prefix + "indexer.k_layernorm", core.index_width);
  }
  loader.give_lane_memory(core);
  return {std::move(core), {loader, parts, width}, {loader, {{prefix + "o_proj", width}}, queries}, scratch};
}

void Mixer::forward(Ops& ops, const Batch& batch, RowsView in, RowsView out) const {
  const RowsView projected = scratch_->projected.view(in.count, in_proj_.matrix().outputs());
  const RowsView heads = out.empty() ? RowsView{} : scratch_->heads.view(in.count, out_proj_.matrix().inputs());
  in_proj_.forward(ops, batch, in, projected);
  if (const auto* core = std::get_if<Attention>(&core_)) {
    ops.run(op::Attend{*core, batch, projected, heads});
  } else {
    ops.run(op::Recur{std::get<DeltaNet>(core_), batch, projected, heads});
  }
  if (!out.empty()) out_proj_.forward(ops, batch, heads, out);
}

FeedForward::FeedForward(WeightLoader& loader, const std::string& layer) {
  const Config& config = loader.config();
  const std::string activation = config.text("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") config.refuse("hidden_act", "silu");
  if (config.has("num_experts")) {
    block_ = load_experts(loader, layer + "mlp.");
  } else {
    block_ = load_mlp(loader, layer + "mlp.", config.size("intermediate_size"));
  }
}

void FeedForward::forward(Ops& ops, const Batch& batch, RowsView in, RowsView out) const {
  if (const auto* experts = std::get_if<Experts>(&block_)) {
    ops.run(op::MixExperts{*experts, batch, in, out});
  } else {
    ops.run(op::ApplyMlp{std::get<Mlp>(block_), batch, in, out});
  }
}

Vocabulary::Vocabulary(WeightLoader& loader) {
  const int tokens = loader.config().size("vocab_size");
  const int width = loader.config().size("hidden_size");
  if (width % kRowAlignment != 0) loader.config().refuse("hidden_size", fmt::format("a multiple of {}", kRowAlignment));
  const bool is_tied = loader.ties_embeddings() && !has_matrix(loader.tensors(), "lm_head");
  const std::string module = loader.trunk() + "embed_tokens";
  embedding_ = is_tied ? loader.matrix(module, tokens, width) : loader.embedding(module, tokens, width);
  if (!is_tied) lm_head_ = loader.matrix("lm_head", tokens, width);
}

void LayeredModel::finish(WeightLoader& loader, bool has_mtp) {
  tower_ = Tower::load(loader);
  info_ = loader.finish(has_mtp, tower_ != nullptr);
}

void LayeredModel::embed_tokens(Ops& ops, const Batch& batch, RowsView out) const {
  ops.run(op::Embed{vocabulary_.embedding(), batch, TokenField::kToken, out, tower_ ? tower_->shelf() : RowsView{}});
}

void LayeredModel::reserve_blocks(Allocator& allocator, int rows) {
  memory_ = {};
  for (RowsView* view : {&input_, &output_}) *view = memory_.rows(allocator, rows, width_);
  scratch_.projected.reserve(allocator, memory_, rows);
  scratch_.heads.reserve(allocator, memory_, rows);
  if (tower_) tower_->reserve(allocator, memory_, rows);
}

std::vector<bool> attention_layers(const Config& config) {
  const int layers = config.count("num_hidden_layers");
  std::vector<bool> is_attention;
  if (!config.has("layer_types")) {
    const int interval = config.size("full_attention_interval", config.has("linear_num_key_heads") ? 4 : 1);
    for (int index = 0; index < layers; ++index) is_attention.push_back((index + 1) % interval == 0);
    return is_attention;
  }
  for (const std::string& type : config.texts("layer_types")) {
    is_attention.push_back(type == "full_attention" || type == "indexed_attention" || type == "qwen_sparse_attention" ||
                           type == "sparse_attention");
    if (!is_attention.back() && type != "linear_attention") {
      fail("config.json: layer_types: expected full_attention or linear_attention, found \"{}\"", type);
    }
  }
  if (std::ssize(is_attention) != layers)
    config.refuse("layer_types", fmt::format("a list of {}, one a layer", layers));
  return is_attention;
}

}  // namespace lockstep
