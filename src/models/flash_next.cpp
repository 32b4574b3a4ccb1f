// Qwen3.8 Flash Next: several residual streams that hyper-connections read and write, an n-gram embedding, and an MTP
// layer.
#include <algorithm>

#include "base/error.h"
#include "checkpoint/formats/mlx.h"
#include "models/architectures.h"
#include "models/blocks/layers.h"
#include "models/blocks/ngram_rows.h"

namespace lockstep {
namespace {

constexpr AttentionKind kIndexedAttention{.normed = true, .gated = true, .indexed = true};

int stream_count(const Config& config) { return config.count("hc_count", {}, 32); }

HyperConnection load_connection(WeightLoader& loader, const std::string& prefix, bool makes_gates) {
  const int streams = stream_count(loader.config());
  const int rank = loader.config().size("hc_lowrank");
  const int width = streams * loader.config().size("hidden_size");
  std::vector<WeightLoader::Part> down = {{prefix + ".input_mix_weight_down", rank}};
  if (makes_gates) down.push_back({prefix + ".block_inject_weight", streams});
  return {loader.norm(prefix + ".hc_norm", width), loader.stack(down, width, {MatrixLayout::Kind::kHcDown, streams}),
          loader.stack({{prefix + ".input_mix_weight_up", width}}, rank, {MatrixLayout::Kind::kHcUp, streams}), streams,
          rank};
}

struct NgramEmbedding {
  NgramEmbedding(WeightLoader& loader, const std::string& prefix, BlockScratch& shared_scratch)
      : rows(loader, prefix + "ple_embedding."), scratch(shared_scratch) {
    const Config& config = loader.config();
    if (config.size("ple_conv_kernel_size", kConvolutionTaps) != kConvolutionTaps) {
      config.refuse("ple_conv_kernel_size", std::to_string(kConvolutionTaps));
    }
    core.streams = stream_count(config);
    core.width = config.size("hidden_size");
    core.dilation = rows.longest_gram();
    const int all = core.streams * core.width;
    core.key_norm = loader.norm(prefix + "norm_key", all);
    core.query_norm = loader.norm(prefix + "norm_query", all);
    core.convolution_norm = loader.norm(prefix + "norm_conv", all);
    core.convolution = loader.vector(prefix + "conv1d.weight", {all, 1, kConvolutionTaps});
    loader.give_lane_memory(core);
    key_value_proj = loader.stack({{prefix + "key_proj", all}, {prefix + "value_proj", core.width}}, rows.width());
    scratch.fit(key_value_proj->outputs());
  }

  void add_to(Ops& ops, const Batch& batch, Residuals& streams) const {
    const RowsView projected = scratch.view(batch.row_count, key_value_proj->outputs());
    ops.run(op::HcWrite{streams});
    streams.pending = {};
    ops.run(op::Linear{*key_value_proj, rows.on_backend(batch.row_count), projected});
    ops.run(op::AddNgram{core, batch, projected, streams.values});
  }

  NgramRows rows;
  BlockScratch& scratch;
  Ngram core;
  MatrixPtr key_value_proj;
};

struct FlashNextLayer {
  FlashNextLayer(WeightLoader& loader, const std::string& prefix, bool is_attention, MixerScratch& scratch)
      : attn_hyper_connection(load_connection(loader, prefix + "attn_hyper_connection", true)),
        mixer(is_attention ? Mixer::attention(loader, prefix, scratch, kIndexedAttention)
                           : Mixer::deltanet(loader, prefix, scratch)),
        mlp_hyper_connection(load_connection(loader, prefix + "mlp_hyper_connection", true)),
        mlp(loader, prefix, scratch) {}

  // Each read first writes back what is pending. The experts' output is left pending in turn.
  void forward(Ops& ops, const Batch& batch, Residuals& streams, RowsView input, RowsView output,
               const RowShare& rows) const {
    const auto read = [&](const HyperConnection& connection) {
      ops.run(op::HcRead{connection, rows.own(streams, connection.streams), rows.own(input)});
      rows.gather(ops, input);
    };
    if (ple) ple->add_to(ops, batch, streams);
    read(attn_hyper_connection);
    mixer.forward(ops, batch, input, output, rows);
    streams = {streams.values, output, streams.gates};
    read(mlp_hyper_connection);
    mlp.forward(ops, batch, input, output);
  }

  std::unique_ptr<NgramEmbedding> ple;
  HyperConnection attn_hyper_connection;
  Mixer mixer;
  HyperConnection mlp_hyper_connection;
  FeedForward mlp;
};

struct FlashNextMtp {
  FlashNextMtp(WeightLoader& loader, int width, MixerScratch& scratch)
      : pre_fc_norm_embedding(loader.norm("mtp.pre_fc_norm_embedding", width)),
        pre_fc_norm_hidden(loader.norm("mtp.pre_fc_norm_hidden", stream_count(loader.config()) * width)),
        fc_embedding(loader.matrix("mtp.fc_embedding", width, width)),
        fc_hidden(loader.matrix("mtp.fc_hidden", width, width)),
        layer(loader, "mtp.layers.0.", true, scratch),
        hyper_connection_mixer(load_connection(loader, "mtp.hyper_connection_mixer", false)) {}

  Norm pre_fc_norm_embedding;
  Norm pre_fc_norm_hidden;
  MatrixPtr fc_embedding;
  MatrixPtr fc_hidden;
  FlashNextLayer layer;
  HyperConnection hyper_connection_mixer;
};

class FlashNext : public LayeredModel {
 public:
  explicit FlashNext(WeightLoader& loader)
      : LayeredModel(loader), streams_(stream_count(loader.config())), place_(loader.place()) {
    const auto prefix = [&](size_t index) { return fmt::format("{}layers.{}.", loader.trunk(), index); };
    for (const bool is_attention : attention_layers(loader.config())) {
      layers_.emplace_back(loader, prefix(layers_.size()), is_attention, scratch_);
    }
    for (const int id : loader.config().integers("ple_layer_ids")) {
      if (id < 1 || id > std::ssize(layers_) || layers_[id - 1].ple) {
        loader.config().refuse("ple_layer_ids", fmt::format("different layers from 1 to {}", layers_.size()));
      }
      layers_[id - 1].ple = std::make_unique<NgramEmbedding>(loader, prefix(id - 1) + "ple.", scratch_.projected);
      ngram_rows_.push_back(&layers_[id - 1].ple->rows);
    }
    hyper_connection_mixer_ = load_connection(loader, loader.trunk() + "hyper_connection_mixer", false);
    if (loader.tensors().has_prefix("mtp.")) mtp_ = std::make_unique<FlashNextMtp>(loader, width_, scratch_);
    scratch_.projected.fit(streams_ * width_);
    finish(loader, mtp_ != nullptr);
  }

  void reserve(Allocator& allocator, int rows, int segments) override {
    rows = round_up(std::max(rows, segments), place_.ranks);
    reserve_blocks(allocator, rows);
    hidden_ = memory_.rows(allocator, rows, width_);
    trunk_residuals_ = memory_.rows(allocator, rows, streams_ * width_);
    gates_ = memory_.values<float>(allocator, static_cast<size_t>(rows) * streams_);
    for (NgramRows* ngram : ngram_rows_) ngram->reserve(allocator, memory_, rows);
    if (mtp_) {
      mtp_residuals_ = memory_.rows(allocator, rows, streams_ * width_);
      chain_residuals_ = memory_.rows(allocator, segments, streams_ * width_);
      chain_hidden_ = memory_.rows(allocator, segments, width_);
    }
  }

  void prepare(Device& device, std::span<const SegmentTokens> segments) override {
    for (NgramRows* ngram : ngram_rows_) ngram->prepare(device, segments);
  }

  void prepare_ahead(std::span<const SegmentTokens> segments) override {
    for (NgramRows* ngram : ngram_rows_) ngram->prepare_ahead(segments);
  }

  RowsView forward(Ops& ops, const Batch& batch) override {
    open_forward(ops, batch);
    return finish_forward(ops, batch);
  }

  void open_forward(Ops& ops, const Batch& batch) override {
    ops.enter_layer(0);
    embed_tokens(ops, batch, trunk_residuals_.first(batch.row_count));
    run_layers(ops, batch, 0, opening_layers());
  }

  RowsView finish_forward(Ops& ops, const Batch& batch) override {
    const int rows = batch.row_count;
    const Residuals streams = run_layers(ops, batch, opening_layers(), info_.layers);
    ops.run(op::HcRead{hyper_connection_mixer_, streams, hidden_.first(rows)});
    return hidden_.first(rows);
  }

  RowsView absorb(Ops& ops, const Batch& batch, bool cache_only) override {
    return run_mtp(ops, batch, trunk_residuals_, mtp_residuals_,
                   cache_only ? RowsView{} : hidden_.first(batch.row_count));
  }

  RowsView start_chain(Ops& ops, const Batch& batch, const Chain& chain) override {
    const int chains = chain.batch.row_count;
    ops.run(op::Gather{mtp_residuals_.first(batch.row_count), chain.source_rows, 1, chain_residuals_.first(chains)});
    ops.run(op::Gather{hidden_.first(batch.row_count), chain.source_rows, 1, chain_hidden_.first(chains)});
    return chain_hidden_.first(chains);
  }

  RowsView step_chain(Ops& ops, const Chain& chain) override {
    return run_mtp(ops, chain.batch, chain_residuals_, chain_residuals_, chain_hidden_.first(chain.batch.row_count));
  }

 private:
  static bool has_ngram(const FlashNextLayer& layer) { return layer.ple != nullptr; }

  // Those before the first n-gram embedding.
  [[nodiscard]] int opening_layers() const {
    return static_cast<int>(std::ranges::find_if(layers_, has_ngram) - layers_.begin());
  }

  // Every layer leaves its output pending. An n-gram embedding needs all rows' streams, so ranks divide the rows only
  // from the last of those on, and put the streams together after the last layer.
  Residuals run_layers(Ops& ops, const Batch& batch, int first, int end) {
    const int rows = batch.row_count;
    Residuals streams{trunk_residuals_.first(rows), first > 0 ? output_.first(rows) : RowsView{}, gates_};
    RowShare share(batch);
    for (int index = first; index < end; ++index) {
      const FlashNextLayer& layer = layers_[index];
      if (layer.ple && std::none_of(layers_.begin() + index + 1, layers_.end(), has_ngram)) share = {place_, batch};
      ops.enter_layer(index);
      layer.forward(ops, batch, streams, input_.first(rows), output_.first(rows), share);
    }
    if (share.is_split()) {
      ops.run(op::HcWrite{share.own(streams, streams_)});
      share.gather(ops, streams.values);
      streams.pending = {};
    }
    return streams;
  }

  // `from` and `to` may be the same streams. With `hidden` empty it only writes the MTP layer's pages.
  RowsView run_mtp(Ops& ops, const Batch& batch, RowsView from, RowsView to, RowsView hidden) {
    const int rows = batch.row_count;
    const RowsView input = input_.first(rows);
    const RowsView output = output_.first(rows);
    const RowsView normed{scratch_.projected.view(0, 0).data, rows, from.width, from.width};
    const auto by_stream = [&](RowsView all) { return RowsView{all.data, rows * streams_, width_, width_}; };
    ops.enter_layer(info_.layers);
    ops.run(op::Embed{vocabulary_.embedding(), batch, TokenField::kNextToken, output});
    ops.run(op::Normalize{mtp_->pre_fc_norm_embedding, output, {}, input});
    ops.run(op::Linear{*mtp_->fc_embedding, input, output});
    ops.run(op::Normalize{mtp_->pre_fc_norm_hidden, from.first(rows), {}, normed});
    ops.run(op::Linear{*mtp_->fc_hidden, by_stream(normed), by_stream(to)});
    Residuals streams{to.first(rows), output, gates_, false};
    if (hidden.empty()) {
      ops.run(op::HcRead{mtp_->layer.attn_hyper_connection, streams, input});
      mtp_->layer.mixer.forward(ops, batch, input, {}, RowShare(batch));
    } else {
      mtp_->layer.forward(ops, batch, streams, input, output, RowShare(batch));
      ops.run(op::HcRead{mtp_->hyper_connection_mixer, streams, hidden});
    }
    return hidden;
  }

  int streams_;
  RankPlace place_;
  std::vector<FlashNextLayer> layers_;
  std::vector<NgramRows*> ngram_rows_;
  HyperConnection hyper_connection_mixer_;
  std::unique_ptr<FlashNextMtp> mtp_;

  RowsView hidden_;  // lm_head's input
  RowsView trunk_residuals_;
  RowsView mtp_residuals_;
  RowsView chain_residuals_;
  RowsView chain_hidden_;
  float* gates_ = nullptr;
};

}  // namespace

std::unique_ptr<Model> make_flash_next(WeightLoader& loader) {
  if (flash_next_norms_hold_one(loader.tensors(), loader.trunk(), loader.whole_config())) loader.use_plain_norms();
  return std::make_unique<FlashNext>(loader);
}

}  // namespace lockstep
