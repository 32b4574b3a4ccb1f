#include "models/blocks/layers.h"

#include "base/error.h"
#include "models/blocks/rotary.h"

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

using Parts = std::vector<WeightLoader::Part>;

// The most ways in which a mixer can be split: `parts_for` gives none for a share that its heads do not allow.
template <typename PartsFor>
HeadShare choose_head_share(const WeightLoader& loader, const PartsFor& parts_for) {
  const auto can_be_cut = [&](const WeightLoader::Part& part) {
    return std::ranges::all_of(part.runs, [&](RowRun run) { return run.first % loader.row_step(part.module) == 0; });
  };
  const RankPlace& place = loader.place();
  for (int ways = place.ranks; ways > 1; ways /= 2) {
    bool suits = true;
    for (int way = 0; way < ways && suits; ++way) {
      const Parts parts = parts_for(HeadShare{ways, way});
      suits = !parts.empty() && std::ranges::all_of(parts, can_be_cut);
    }
    if (suits) return {ways, place.rank * ways / place.ranks};
  }
  return {};
}

ColumnSplit split_heads(const WeightLoader& loader, HeadShare share, int columns, int tables) {
  ColumnSplit split = split_columns(loader.place(), columns / tables, columns / tables / share.ways);
  split.tables = tables;
  return split;
}

}  // namespace

void Projection::forward(Ops& ops, const Batch& batch, RowsView in, RowsView out) const {
  ops.run(op::Linear{*matrix_, in, out});
  if (adaptation_->applies(batch)) ops.run(op::Adapt{*adaptation_, batch, in, out});
}

Mixer::Mixer(std::variant<DeltaNet, Attention> core, Projection in_proj, const ColumnSplit& heads, Projection out_proj,
             MixerScratch& scratch)
    : core_(std::move(core)),
      in_proj_(std::move(in_proj)),
      heads_(heads),
      out_proj_(std::move(out_proj)),
      scratch_(&scratch) {
  scratch.projected.fit(in_proj_.matrix().outputs());
  scratch.heads.fit(out_proj_.matrix().inputs());
  if (heads.is_split()) scratch.own.fit(heads.widest());
}

Mixer Mixer::deltanet(WeightLoader& loader, const std::string& layer, MixerScratch& scratch) {
  const std::string prefix = layer + "linear_attn.";
  const int width = loader.config().size("hidden_size");
  DeltaNet core = deltanet_shape(loader.config());
  const int values = core.value_heads * core.value_width;
  const int keys = core.key_heads * core.key_width;
  const int channels = 2 * keys + values;
  const Tensor* out_proj = loader.tensors().find(prefix + "out_proj.weight");
  core.deals_heads = out_proj != nullptr && out_proj->has_dealt_heads;
  const RowOrder order{0, core.deals_heads ? core.key_heads : 1, core.value_heads / core.key_heads, core.value_width};
  const auto parts_for = [&](HeadShare share) -> Parts {
    if (!share.suits(core.value_heads, core.key_heads) || (core.deals_heads && core.key_heads < share.ways) ||
        (share.ways > 1 && core.value_width % kRowAlignment != 0))
      return {};
    const std::vector<RowRun> each_head = {share.rows(core.value_heads, 1)};
    Parts parts = {{prefix + "in_proj_qkv",
                    channels,
                    {share.rows(core.key_heads, core.key_width), share.rows(core.key_heads, core.key_width, keys),
                     share.rows(core.value_heads, core.value_width, 2 * keys)}},
                   {prefix + "in_proj_z", values, {share.rows(core.value_heads, core.value_width)}},
                   {prefix + "in_proj_a", core.value_heads, each_head},
                   {prefix + "in_proj_b", core.value_heads, each_head}};
    if (share.ways == 1) parts[0].runs = {{0, channels}};
    return parts;
  };
  const HeadShare share = choose_head_share(loader, parts_for);
  const Parts parts = parts_for(share);
  Projection in_proj(loader, parts, width);
  const auto vector = [&](const char* name, const Shape& shape, const std::vector<RowRun>& runs, int each) {
    return loader.load(cut_values(loader.tensors().take_floats(prefix + name, shape), runs, each));
  };
  core.convolution = vector("conv1d.weight", {channels, 1, kConvolutionTaps}, parts[0].runs, kConvolutionTaps);
  core.a_log = vector("A_log", {core.value_heads}, parts[2].runs, 1);
  core.dt_bias = vector("dt_bias", {core.value_heads}, parts[2].runs, 1);
  core.norm = loader.norm(prefix + "norm", core.value_width, 0);
  const ColumnSplit heads = split_heads(loader, share, values, core.deals_heads ? order.inner : 1);
  core.key_heads = share.own(core.key_heads);
  core.value_heads = share.own(core.value_heads);
  loader.give_lane_memory(core);
  return {std::move(core), std::move(in_proj), heads, {loader, {{prefix + "out_proj", width}}, values, order}, scratch};
}

Mixer Mixer::attention(WeightLoader& loader, const std::string& layer, MixerScratch& scratch, AttentionKind kind) {
  const std::string prefix = layer + "self_attn.";
  const int width = loader.config().size("hidden_size");
  Attention core = attention_shape(loader.config(), kind);
  const int queries = core.query_heads * core.head_width;
  const int keys = core.kv_heads * core.head_width;
  const auto parts_for = [&](HeadShare share) -> Parts {
    if (!share.suits(core.query_heads, core.kv_heads) || (share.ways > 1 && core.head_width % kRowAlignment != 0))
      return {};
    const int query_width = core.head_width * (kind.gated ? 2 : 1);
    const std::vector<RowRun> own_keys = {share.rows(core.kv_heads, core.head_width)};
    return {{prefix + "q_proj", core.query_heads * query_width, {share.rows(core.query_heads, query_width)}},
            {prefix + "k_proj", keys, own_keys},
            {prefix + "v_proj", keys, own_keys}};
  };
  const HeadShare share = choose_head_share(loader, parts_for);
  Parts parts = parts_for(share);
  core.query_heads = share.own(core.query_heads);
  core.kv_heads = share.own(core.kv_heads);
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
  return {std::move(core),
          {loader, parts, width},
          split_heads(loader, share, queries, 1),
          {loader, {{prefix + "o_proj", width}}, queries},
          scratch};
}

void Mixer::forward(Ops& ops, const Batch& batch, RowsView in, RowsView out, const RowShare& rows) const {
  const RowsView projected = scratch_->projected.view(in.count, in_proj_.matrix().outputs());
  const RowsView heads = out.empty() ? RowsView{} : scratch_->heads.view(in.count, out_proj_.matrix().inputs());
  const bool shares = !out.empty() && heads_.is_split();
  const RowsView widest = scratch_->own.view(in.count, heads_.widest());
  const RowsView own = shares ? widest.columns(0, heads_.own()) : heads;
  in_proj_.forward(ops, batch, in, projected);
  if (const auto* core = std::get_if<Attention>(&core_)) {
    ops.run(op::Attend{*core, batch, projected, own});
  } else {
    ops.run(op::Recur{std::get<DeltaNet>(core_), batch, projected, own});
  }
  if (shares) ops.run(op::Share{heads_, widest, heads});
  if (!out.empty()) out_proj_.forward(ops, rows.own(batch), rows.own(heads), rows.own(out));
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
  scratch_.own.reserve(allocator, memory_, rows);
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
