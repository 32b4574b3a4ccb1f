#include "models/weight_loader.h"

#include "base/error.h"
#include "checkpoint/checkpoint.h"

namespace lockstep {

std::string trunk_prefix(const TensorStore& tensors) {
  return tensors.has_prefix("model.language_model.") ? "model.language_model." : "model.";
}

WeightLoader::WeightLoader(Checkpoint& checkpoint, const Backend& backend, ProgressBar* progress)
    : whole_config_(checkpoint.config()),
      config_(checkpoint.config().text_model()),
      tensors_(checkpoint.tensors()),
      backend_(backend),
      progress_(progress),
      trunk_(trunk_prefix(tensors_)),
      picture_rows_(checkpoint.picture_rows()),
      ties_embeddings_(checkpoint.config().flag("tie_word_embeddings", false) ||
                       config_.flag("tie_word_embeddings", false)) {
  survey_.info.architecture = checkpoint.config().text("model_type");
}

void WeightLoader::split_experts(const ExpertSplit& split) {
  survey_.info.experts.split = split;
  survey_.info.expert_cache = backend_.weights.make_expert_cache(split);
}

MatrixPtr WeightLoader::embedding(const std::string& module, int rows, int columns) {
  MatrixPtr table = stack({{module, rows}}, columns, {.on_host = static_cast<bool>(survey_.info.experts.split)});
  survey_.info.embedding_bytes = table->size_bytes();
  return table;
}

MatrixPtr WeightLoader::stack(std::vector<Part> parts, int columns, MatrixLayout layout) {
  constexpr size_t kTakenTogether = 32;
  // A file may store the last rows apart, and in another format.
  if (const Tensor* tail = tensors_.find(parts.back().module + ".tail.weight");
      tail != nullptr && !tail->shape.empty() && parts.back().runs.empty()) {
    const auto rows = static_cast<int>(std::min<int64_t>(tail->shape.front(), parts.back().rows));
    parts.back().rows -= rows;
    parts.push_back({parts.back().module + ".tail", rows});
  }
  std::vector<MatrixSource> sources(parts.size());
  workers_.for_each(parts.size(), kTakenTogether, [&](size_t index) {
    sources[index] = take_matrix(tensors_, parts[index].module, parts[index].rows, columns);
  });
  std::vector<MatrixSource> own;
  for (size_t index = 0; index < parts.size(); ++index) {
    for (const RowRun& run : parts[index].runs) {
      own.push_back(cut_rows(sources[index], run));
      own.back().continues = &run != parts[index].runs.data();
    }
    if (parts[index].runs.empty()) own.push_back(std::move(sources[index]));
  }
  return load(own, layout);
}

MatrixPtr WeightLoader::load(std::span<const MatrixSource> parts, MatrixLayout layout) {
  for (const MatrixSource& part : parts) {
    const bool has_groups = part.format == WeightFormat::kAffine || part.format == WeightFormat::kBlockFp8 ||
                            part.block != BlockType::kPlain;
    if (has_groups && layout.kind == MatrixLayout::Kind::kHcDown && part.columns / layout.streams % 32 != 0) {
      fail("tensor {}.weight: {} needs a hidden_size that is a multiple of 32", part.name, format_name(part));
    }
    // Its outputs come 128 at a time, so no other rows can be woven into them.
    const bool is_woven = layout.kind != MatrixLayout::Kind::kStacked || layout.experts > 0;
    const bool is_trellis = part.format == WeightFormat::kTrellis;
    if (is_woven && is_trellis != (parts.front().format == WeightFormat::kTrellis))
      fail("{}: expected EXL3 in both it and {}, or in neither", part.name, parts.front().name);
    if (is_trellis && (layout.kind == MatrixLayout::Kind::kHcDown || layout.kind == MatrixLayout::Kind::kHcUp ||
                       part.name.ends_with("embed_tokens")))
      fail("tensor {}.trellis: embeddings and hyper-connections are not served in EXL3", part.name);
    survey_.matrix_bytes[format_name(part)] += loaded_bytes(part);
    const bool is_rounded = part.format == WeightFormat::kF16 || part.format == WeightFormat::kF32;
    if (!is_loading())
      survey_.matrices.push_back(
          {part.name, is_rounded ? WeightFormat::kBf16 : part.format, part.rows, part.columns, part.bits});
  }
  if (layout.experts > 0) layout.cache = survey_.info.expert_cache.get();
  MatrixPtr matrix = is_loading() ? backend_.weights.load(parts, layout) : backend_.weights.outline(parts, layout);
  survey_.info.weight_bytes += matrix->size_bytes();
  if (layout.experts > 0) {
    ExpertSizes& experts = survey_.info.experts;
    experts.count = layout.experts;
    experts.layers += layout.kind == MatrixLayout::Kind::kGated ? 1 : 0;
    experts.bytes += matrix->size_bytes();
    experts.weights += static_cast<size_t>(layout.experts) * matrix->outputs() * matrix->inputs();
    if (experts.layers == 1) experts.first_layer_bytes = experts.bytes;
  }
  if (is_loading()) progress_->show(survey_.info.weight_bytes);
  return matrix;
}

Buffer WeightLoader::load(std::span<const float> values) {
  survey_.info.weight_bytes += values.size_bytes();
  return is_loading() ? backend_.weights.load(values) : Buffer(nullptr, values.size_bytes(), {});
}

Norm WeightLoader::norm(const std::string& module, int width, float offset) {
  std::vector<float> weight = tensors_.take_floats(module + ".weight", {width});
  for (float& value : weight) value += offset;
  return {load(weight), static_cast<float>(config_.positive("rms_norm_eps", 1e-6))};
}

RouteNotes WeightLoader::give_route_notes(int chosen) {
  RoutePart& part = survey_.info.routes;
  if (routed_layers_ == 0) {
    part = {survey_.info.lane_bytes.page, config_.size("num_hidden_layers"), chosen};
    survey_.info.lane_bytes.page += round_up<size_t>(sizeof(uint16_t) * kPageTokens * part.layers * chosen, 256);
  }
  if (routed_layers_ == part.layers) return {};
  return {part.offset + sizeof(uint16_t) * chosen * routed_layers_++, part.layers * chosen};
}

std::shared_ptr<Adaptation> WeightLoader::adaptable(const std::vector<Part>& parts, int columns, RowOrder input_order) {
  AdapterSite site{.inputs = columns, .input_order = input_order, .adaptation = std::make_shared<Adaptation>()};
  Adaptation& adaptation = *site.adaptation;
  if (!parts.front().module.starts_with(trunk_)) return site.adaptation;
  for (const Part& part : parts) {
    site.modules.push_back(part.module.substr(trunk_.size()));
    site.outputs.push_back(part.rows);
    site.runs.push_back(part.runs.empty() ? std::vector<RowRun>{{0, part.rows}} : part.runs);
    int& end = adaptation.starts[adaptation.parts + 1] = adaptation.starts[adaptation.parts];
    for (const RowRun& run : site.runs.back()) end += run.count;
    ++adaptation.parts;
  }
  return survey_.info.adapter_sites.emplace_back(site).adaptation;
}

ModelInfo WeightLoader::finish(bool has_mtp, bool has_tower) {
  tensors_.expect_all_used();
  survey_.info.vocabulary = config_.size("vocab_size");
  survey_.info.max_positions = config_.size("max_position_embeddings");
  survey_.info.layers = config_.size("num_hidden_layers");
  survey_.info.has_mtp = has_mtp;
  survey_.info.picture_rows = has_tower ? picture_rows_ : 0;
  return survey_.info;
}

}  // namespace lockstep
