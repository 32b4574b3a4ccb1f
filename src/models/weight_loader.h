#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/progress.h"
#include "base/workers.h"
#include "checkpoint/config.h"
#include "checkpoint/formats/matrices.h"
#include "models/model.h"

namespace lockstep {

// What the names of the trunk's tensors start with.
std::string trunk_prefix(const TensorStore& tensors);

// Turns named tensors into a backend's weights, and hands out each layer's part of a lane's memory.
//
// An architecture is built twice. The first time nothing is loaded, so that a bad or oversized checkpoint is refused
// at once and not after minutes.
class WeightLoader {
 public:
  struct Part {
    std::string module;
    int rows = 0;
    std::vector<RowRun> runs;  // that this rank takes; none for all
  };

  // Without `progress` it only checks and counts: matrices have a shape and no contents, and vectors are empty.
  WeightLoader(Checkpoint& checkpoint, const Backend& backend, ProgressBar* progress);

  [[nodiscard]] const Config& config() const { return config_; }  // of the text model
  [[nodiscard]] const Config& whole_config() const { return whole_config_; }
  [[nodiscard]] TensorStore& tensors() const { return tensors_; }
  [[nodiscard]] bool is_loading() const { return progress_ != nullptr; }
  [[nodiscard]] const std::string& trunk() const { return trunk_; }
  [[nodiscard]] int picture_rows() const { return picture_rows_; }
  [[nodiscard]] bool ties_embeddings() const { return ties_embeddings_; }

  [[nodiscard]] const RankPlace& place() const { return backend_.place; }
  // The least share of a matrix that ranks can take.
  [[nodiscard]] int row_step(const std::string& module) const {
    return tensors_.has(module + ".trellis") ? kTurnedValues : 1;
  }

  // Norms multiply by 1 + w unless this is called.
  void use_plain_norms() { norm_offset_ = 0; }

  void split_experts(const ExpertSplit& split);

  MatrixPtr matrix(const std::string& module, int rows, int columns) { return stack({{module, rows}}, columns); }
  // One that is only looked up. Where experts are split, its room is better spent on them.
  MatrixPtr embedding(const std::string& module, int rows, int columns);
  MatrixPtr stack(std::vector<Part> parts, int columns, MatrixLayout layout = {});
  MatrixPtr load(std::span<const MatrixSource> parts, MatrixLayout layout);
  Buffer load(std::span<const float> values);
  Buffer vector(const std::string& name, const Shape& shape) { return load(tensors_.take_floats(name, shape)); }
  Norm norm(const std::string& module, int width) { return norm(module, width, norm_offset_); }
  Norm norm(const std::string& module, int width, float offset);

  // Sets layer.offset.
  template <typename Layer>
  void give_lane_memory(Layer& layer) {
    const LayerBytes needed = backend_.ops.layer_bytes(layer);
    if constexpr (requires { layer.index_budget; }) {
      survey_.info.index_budget = layer.index_budget;
      survey_.info.index_block = std::max(layer.index_block, 1);
    }
    layer.offset = survey_.info.lane_bytes;
    survey_.info.lane_bytes = {layer.offset.slot + needed.slot, layer.offset.log_row + needed.log_row,
                               layer.offset.page + needed.page};
  }
  // For each layer's experts in turn. Those of the MTP layer get no notes.
  RouteNotes give_route_notes(int chosen);
  // Lets adapters change a matrix of the trunk.
  std::shared_ptr<Adaptation> adaptable(const std::vector<Part>& parts, int columns, RowOrder input_order = {});
  void count_host_table(size_t size_bytes, int history) {
    survey_.info.host_table_bytes += size_bytes;
    survey_.info.table_history = std::max(survey_.info.table_history, history);
  }

  // Call it last. Throws an Error if a tensor was passed over.
  ModelInfo finish(bool has_mtp, bool has_tower);
  [[nodiscard]] const ModelSurvey& survey() const { return survey_; }

 private:
  static constexpr int kMostThreads = 8;

  Config whole_config_;
  Config config_;
  TensorStore& tensors_;
  const Backend& backend_;
  ProgressBar* progress_;
  std::string trunk_;
  int picture_rows_;
  bool ties_embeddings_;
  float norm_offset_ = 1;
  int routed_layers_ = 0;
  ModelSurvey survey_;
  Workers workers_{kMostThreads};
};

}  // namespace lockstep
