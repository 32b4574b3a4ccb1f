// The families with one residual stream. Qwen3.5 mixes DeltaNet with gated attention and has an MTP layer; Qwen3 and
// Llama have plain norms and attention throughout.
#include "base/error.h"
#include "checkpoint/formats/mlx.h"
#include "models/architectures.h"
#include "models/blocks/layers.h"

namespace lockstep {
namespace {

struct DecoderLayer {
  DecoderLayer(WeightLoader& loader, const std::string& prefix, int width, MixerScratch& scratch, Mixer loaded_mixer)
      : input_layernorm(loader.norm(prefix + "input_layernorm", width)),
        mixer(std::move(loaded_mixer)),
        post_attention_layernorm(loader.norm(prefix + "post_attention_layernorm", width)),
        mlp(loader, prefix, scratch) {}

  // Each norm first adds what is pending to the residual. The MLP's output is left pending in turn.
  void forward(Ops& ops, const Batch& batch, RowsView residual, RowsView pending, RowsView input,
               RowsView output) const {
    ops.run(op::Normalize{input_layernorm, residual, pending, input});
    mixer.forward(ops, batch, input, output, RowShare(batch));
    ops.run(op::Normalize{post_attention_layernorm, residual, output, input});
    mlp.forward(ops, batch, input, output);
  }

  Norm input_layernorm;
  Mixer mixer;
  Norm post_attention_layernorm;
  FeedForward mlp;
};

struct DecoderMtp {
  DecoderMtp(WeightLoader& loader, int width, MixerScratch& scratch, AttentionKind kind)
      : pre_fc_norm_embedding(loader.norm("mtp.pre_fc_norm_embedding", width)),
        pre_fc_norm_hidden(loader.norm("mtp.pre_fc_norm_hidden", width)),
        fc(loader.matrix("mtp.fc", width, 2 * width)),
        layer(loader, "mtp.layers.0.", width, scratch, Mixer::attention(loader, "mtp.layers.0.", scratch, kind)),
        norm(loader.norm("mtp.norm", width)) {
    scratch.projected.fit(fc->inputs());
  }

  Norm pre_fc_norm_embedding;
  Norm pre_fc_norm_hidden;
  MatrixPtr fc;
  DecoderLayer layer;
  Norm norm;
};

class PlainDecoder : public LayeredModel {
 public:
  PlainDecoder(WeightLoader& loader, AttentionKind kind, bool has_mtp) : LayeredModel(loader) {
    for (const bool is_attention : attention_layers(loader.config())) {
      const std::string prefix = fmt::format("{}layers.{}.", loader.trunk(), layers_.size());
      layers_.emplace_back(
          loader, prefix, width_, scratch_,
          is_attention ? Mixer::attention(loader, prefix, scratch_, kind) : Mixer::deltanet(loader, prefix, scratch_));
    }
    norm_ = loader.norm(loader.trunk() + "norm", width_);
    if (has_mtp) mtp_ = std::make_unique<DecoderMtp>(loader, width_, scratch_, kind);
    finish(loader, has_mtp);
  }

  void reserve(Allocator& allocator, int rows, int segments) override {
    rows = std::max(rows, segments);
    reserve_blocks(allocator, rows);
    for (RowsView* view : {&residual_, &trunk_hidden_}) *view = memory_.rows(allocator, rows, width_);
    if (mtp_) {
      mtp_hidden_ = memory_.rows(allocator, rows, width_);
      chain_hidden_ = memory_.rows(allocator, segments, width_);
    }
  }

  void prepare(Device& /*device*/, std::span<const SegmentTokens> /*segments*/) override {}

  RowsView forward(Ops& ops, const Batch& batch) override {
    const int rows = batch.row_count;
    const RowsView residual = residual_.first(rows);
    const RowsView output = output_.first(rows);
    ops.enter_layer(0);
    embed_tokens(ops, batch, residual);
    for (int index = 0; index < info_.layers; ++index) {
      ops.enter_layer(index);
      layers_[index].forward(ops, batch, residual, index > 0 ? output : RowsView{}, input_.first(rows), output);
    }
    ops.run(op::Normalize{norm_, residual, output, trunk_hidden_.first(rows)});
    return trunk_hidden_.first(rows);
  }

  RowsView absorb(Ops& ops, const Batch& batch, bool cache_only) override {
    return run_mtp(ops, batch, trunk_hidden_, cache_only ? RowsView{} : mtp_hidden_.first(batch.row_count));
  }

  RowsView start_chain(Ops& ops, const Batch& batch, const Chain& chain) override {
    const RowsView hidden = chain_hidden_.first(chain.batch.row_count);
    ops.run(op::Gather{mtp_hidden_.first(batch.row_count), chain.source_rows, 1, hidden});
    return hidden;
  }

  RowsView step_chain(Ops& ops, const Chain& chain) override {
    return run_mtp(ops, chain.batch, chain_hidden_, chain_hidden_.first(chain.batch.row_count));
  }

 private:
  // `from` and `to` may be the same rows. With `to` empty it only writes the MTP layer's pages.
  RowsView run_mtp(Ops& ops, const Batch& batch, RowsView from, RowsView to) {
    const int rows = batch.row_count;
    const RowsView residual = residual_.first(rows);
    const RowsView input = input_.first(rows);
    const RowsView output = output_.first(rows);
    const RowsView joined = scratch_.projected.view(rows, 2 * width_);
    ops.enter_layer(info_.layers);
    ops.run(op::Embed{vocabulary_.embedding(), batch, TokenField::kNextToken, input});
    ops.run(op::Normalize{mtp_->pre_fc_norm_embedding, input, {}, joined.columns(0, width_)});
    ops.run(op::Normalize{mtp_->pre_fc_norm_hidden, from.first(rows), {}, joined.columns(width_, width_)});
    ops.run(op::Linear{*mtp_->fc, joined, residual});
    if (to.empty()) {
      ops.run(op::Normalize{mtp_->layer.input_layernorm, residual, {}, input});
      mtp_->layer.mixer.forward(ops, batch, input, {}, RowShare(batch));
    } else {
      mtp_->layer.forward(ops, batch, residual, {}, input, output);
      ops.run(op::Normalize{mtp_->norm, residual, output, to});
    }
    return to;
  }

  std::vector<DecoderLayer> layers_;
  Norm norm_;
  std::unique_ptr<DecoderMtp> mtp_;

  RowsView residual_;
  RowsView trunk_hidden_;
  RowsView mtp_hidden_;
  RowsView chain_hidden_;
};

}  // namespace

std::unique_ptr<Model> make_qwen3_5(WeightLoader& loader) {
  if (qwen3_5_norms_hold_one(loader.tensors(), loader.trunk(), loader.config().count("num_hidden_layers"))) {
    loader.use_plain_norms();
  }
  const AttentionKind kind{.normed = true, .gated = loader.config().flag("attn_output_gate", true)};
  return std::make_unique<PlainDecoder>(loader, kind, loader.tensors().has_prefix("mtp."));
}

std::unique_ptr<Model> make_qwen3(WeightLoader& loader) {
  loader.use_plain_norms();
  return std::make_unique<PlainDecoder>(loader, AttentionKind{.normed = true}, false);
}

std::unique_ptr<Model> make_llama(WeightLoader& loader) {
  loader.use_plain_norms();
  return std::make_unique<PlainDecoder>(loader, AttentionKind{}, false);
}

}  // namespace lockstep
