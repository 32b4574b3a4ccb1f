// The blocks that every architecture is made of.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "models/activations.h"
#include "models/tower.h"
#include "models/weight_loader.h"

namespace lockstep {

// What a family's attention has beyond Llama's.
struct AttentionKind {
  bool normed = false;
  bool gated = false;
  bool indexed = false;
};

// A dense matrix that adapters may change.
class Projection {
 public:
  Projection(WeightLoader& loader, const std::vector<WeightLoader::Part>& parts, int columns, RowOrder input_order = {})
      : matrix_(loader.stack(parts, columns)), adaptation_(loader.adaptable(parts, columns, input_order)) {}

  [[nodiscard]] const Matrix& matrix() const { return *matrix_; }
  void forward(Ops& ops, const Batch& batch, RowsView in, RowsView out) const;

 private:
  MatrixPtr matrix_;
  std::shared_ptr<Adaptation> adaptation_;
};

// What a model's blocks share.
struct MixerScratch {
  BlockScratch projected;
  BlockScratch heads;
  BlockScratch own;  // this rank's columns of what the ranks make between them
};

// DeltaNet or attention: the block in which a row sees its history.
class Mixer {
 public:
  static Mixer deltanet(WeightLoader& loader, const std::string& layer, MixerScratch& scratch);
  static Mixer attention(WeightLoader& loader, const std::string& layer, MixerScratch& scratch, AttentionKind kind);

  // With `out` empty, an attention block only writes its pages. Else it writes this rank's `rows` of `out`.
  void forward(Ops& ops, const Batch& batch, RowsView in, RowsView out, const RowShare& rows) const;

 private:
  Mixer(std::variant<DeltaNet, Attention> core, Projection in_proj, const ColumnSplit& heads, Projection out_proj,
        MixerScratch& scratch);

  std::variant<DeltaNet, Attention> core_;
  Projection in_proj_;  // every projection of the input, stacked
  ColumnSplit heads_;
  Projection out_proj_;  // whole on every rank, which saves an exchange
  const MixerScratch* scratch_;
};

// Experts if the config has them, else one SwiGLU.
class FeedForward {
 public:
  FeedForward(WeightLoader& loader, const std::string& layer, MixerScratch& scratch);

  void forward(Ops& ops, const Batch& batch, RowsView in, RowsView out) const;

 private:
  std::variant<Mlp, Experts> block_;
  ColumnSplit outputs_;
  const MixerScratch* scratch_;
};

// embed_tokens and lm_head.
class Vocabulary {
 public:
  explicit Vocabulary(WeightLoader& loader);

  [[nodiscard]] const Matrix& embedding() const { return *embedding_; }
  [[nodiscard]] const Matrix& lm_head() const { return lm_head_ ? *lm_head_ : *embedding_; }

 private:
  MatrixPtr embedding_;
  MatrixPtr lm_head_;  // empty when tied
};

// The part of a model that does not depend on how its layers are joined.
class LayeredModel : public Model {
 public:
  [[nodiscard]] const ModelInfo& info() const final { return info_; }
  [[nodiscard]] const Matrix& lm_head() const final { return vocabulary_.lm_head(); }
  [[nodiscard]] const Tower* tower() const final { return tower_.get(); }

  void run_tower(const Backend& backend, const Picture& picture, int piece, int shelf_row) final {
    tower_->run(backend, picture, piece, shelf_row);
  }
  void call_largest_picture(Ops& ops) final { tower_->call_largest(ops); }
  bool bring_adapter(Device& device, const Adapter& adapter, AdapterRoom room) final {
    return upload_adapter(device, info_.adapter_sites, adapter, room);
  }
  void drop_adapters() final {
    for (const AdapterSite& site : info_.adapter_sites) site.adaptation->changes = nullptr;
  }

 protected:
  explicit LayeredModel(WeightLoader& loader) : width_(loader.config().size("hidden_size")), vocabulary_(loader) {}

  // Loads the tower. Call it last.
  void finish(WeightLoader& loader, bool has_mtp);
  void embed_tokens(Ops& ops, const Batch& batch, RowsView out) const;
  // Gives up all earlier activations, and makes those that every block uses.
  void reserve_blocks(Allocator& allocator, int rows);

  int width_;
  MixerScratch scratch_;
  Vocabulary vocabulary_;
  std::unique_ptr<Tower> tower_;
  ModelInfo info_;
  ActivationMemory memory_;
  RowsView input_;   // of a block
  RowsView output_;  // of a block
};

// For each layer, whether it is attention and not DeltaNet.
std::vector<bool> attention_layers(const Config& config);

}  // namespace lockstep
