#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "models/adapter.h"
#include "models/segment_tokens.h"
#include "ops/backend.h"

namespace lockstep {

class Checkpoint;
class Tower;
struct Picture;

// The routed experts of all layers, the MTP layer's too.
struct ExpertSizes {
  int count = 0;  // in a layer
  int layers = 0;
  size_t bytes = 0;
  size_t first_layer_bytes = 0;
  size_t weights = 0;
  ExpertSplit split;

  [[nodiscard]] size_t host_bytes() const { return split ? bytes / count * split.away : 0; }
  // With the room for one layer's on their way through.
  [[nodiscard]] size_t device_bytes() const {
    return bytes - host_bytes() + (split ? first_layer_bytes / count * split.away : 0);
  }
};

// The part of a page that holds the experts which its positions chose.
struct RoutePart {
  size_t offset = 0;
  int layers = 0;  // 0 in a model without experts
  int chosen = 0;
};

struct ModelInfo {
  std::string architecture;
  int vocabulary = 0;
  int max_positions = 0;
  int layers = 0;
  int index_budget = 0;  // the positions that a query sees under an indexer; 0 for dense attention
  int index_block = 1;
  int picture_rows = 0;  // the most of one; 0 without a tower
  bool has_mtp = false;
  LayerBytes
      lane_bytes;  // of a slot, a log row and a page, over all layers and the MTP layer; slot 0 if none is recurrent
  size_t weight_bytes = 0;  // as the backend packs them
  size_t host_table_bytes = 0;
  int table_history = 0;       // how many tokens before a row's own choose its rows of that table
  size_t embedding_bytes = 0;  // unless it is lm_head too
  ExpertSizes experts;
  RoutePart routes;
  std::vector<AdapterSite> adapter_sites;
  std::shared_ptr<ExpertCache> expert_cache;  // of a loaded model whose experts are split

  // The embedding is in host memory if experts are.
  [[nodiscard]] size_t pinned_bytes() const { return experts.split ? experts.host_bytes() + embedding_bytes : 0; }
  [[nodiscard]] size_t device_bytes() const {
    return weight_bytes - experts.bytes + experts.device_bytes() - (experts.split ? embedding_bytes : 0);
  }
};

// One architecture's weights and forward passes. Apart from `reserve` and `prepare`, its functions only call ops on
// fixed buffers, with arguments that follow from the batch's sizes, so a backend may record and replay them.
class Model {
 public:
  Model() = default;
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;
  virtual ~Model() = default;

  [[nodiscard]] virtual const ModelInfo& info() const = 0;
  [[nodiscard]] virtual const Matrix& lm_head() const = 0;
  [[nodiscard]] virtual const Tower* tower() const = 0;  // null if it has none

  // Allocates activations for passes of up to `rows` rows and `segments` segments.
  virtual void reserve(Allocator& allocator, int rows, int segments) = 0;

  // Does the host's gathers for the next pass and queues their upload.
  virtual void prepare(Device& device, std::span<const SegmentTokens> segments) = 0;
  // Called while each pass runs, with the rows that are likely to be in the next one. Throws an Error if a file that
  // the host gathers from has changed: the pass's results must then not be used.
  virtual void prepare_ahead(std::span<const SegmentTokens> /*segments*/) {}

  // The trunk. Returns each row's input to lm_head, valid until the next call of any pass.
  virtual RowsView forward(Ops& ops, const Batch& batch) = 0;
  // The same in two parts, of which the first needs nothing from `prepare`.
  virtual void open_forward(Ops& /*ops*/, const Batch& /*batch*/) {}
  virtual RowsView finish_forward(Ops& ops, const Batch& batch) { return forward(ops, batch); }

  // The MTP layer over the same batch, from the trunk's final state and each row's next_token. With `cache_only` it
  // stops once its pages are written, and returns nothing; else it returns each row's input to lm_head.
  virtual RowsView absorb(Ops& ops, const Batch& batch, bool cache_only) = 0;
  // Starts the chains from the absorbed rows chain.source_rows. Returns each chain's input to lm_head.
  virtual RowsView start_chain(Ops& ops, const Batch& batch, const Chain& chain) = 0;
  // One more row of the MTP layer for each chain. Returns the same.
  virtual RowsView step_chain(Ops& ops, const Chain& chain) = 0;

  // Tower::run and Tower::call_largest.
  virtual void run_tower(const Backend& backend, const Picture& picture, int piece, int shelf_row) = 0;
  virtual void call_largest_picture(Ops& ops) = 0;

  // See `upload_adapter`. They must be dropped before their rooms are freed.
  virtual bool bring_adapter(Device& device, const Adapter& adapter, AdapterRoom room) = 0;
  virtual void drop_adapters() = 0;
};

struct MatrixShape {
  std::string name;
  WeightFormat format = WeightFormat::kBf16;  // once loaded, so never F16 or F32
  int rows = 0;
  int columns = 0;
  int bits = 0;
};

// What a model would take, found from its checkpoint's headers.
struct ModelSurvey {
  ModelInfo info;
  std::map<std::string_view, size_t> matrix_bytes;  // by the name of the stored format
  std::vector<MatrixShape> matrices;                // in the order of loading
  std::shared_ptr<Model> outline;  // its matrices have shapes and no contents: only for sizing its passes
};

// Checks every tensor against the config and loads none. Throws an Error that names what is wrong.
ModelSurvey survey_model(Checkpoint& checkpoint, const Backend& backend);

// Says where a model's experts go, on a device as it is before the load. It may throw an Error.
using ExpertPlacer = std::function<ExpertSplit(const ModelSurvey&, const DeviceInfo&)>;

// Loads a model on every rank.
class RankLoader {
 public:
  RankLoader() = default;
  RankLoader(const RankLoader&) = delete;
  RankLoader& operator=(const RankLoader&) = delete;
  virtual ~RankLoader() = default;

  virtual std::unique_ptr<Model> load(Checkpoint& checkpoint, const ExpertPlacer& place) = 0;
};

// Surveys, then loads every weight. The checkpoint and the backend must outlive the model.
std::unique_ptr<Model> load_model(Checkpoint& checkpoint, const Backend& backend, const ExpertPlacer& place = {});

}  // namespace lockstep
