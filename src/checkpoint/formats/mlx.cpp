#include "checkpoint/formats/mlx.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "checkpoint/formats/mlx_lm_layout.h"

namespace lockstep {
namespace {

constexpr std::string_view kMlxTextModel = "language_model.";
constexpr std::string_view kMlxShards = ".ngram_embedding.shards.";

std::optional<std::string> name_outside_mlx(std::string_view name) {
  size_t lead = name.starts_with(kMlxTextModel) ? kMlxTextModel.size() : 0;
  if (name.substr(lead).starts_with("model.mtp.")) lead = name.find("mtp.");
  const size_t shards = name.find(kMlxShards);
  if (lead == 0 && shards == std::string_view::npos) return std::nullopt;
  std::string renamed(name);
  if (shards != std::string_view::npos) renamed.replace(shards, kMlxShards.size(), ".ngram_embedding.shard_");
  return renamed.substr(lead);
}

// [channels, taps, 1], where transformers has [channels, 1, taps].
bool has_mlx_convolutions(const TensorStore& tensors, const std::string& trunk, int layers) {
  for (int layer = 0; layer < layers; ++layer) {
    const Tensor* convolution = tensors.find(fmt::format("{}layers.{}.linear_attn.conv1d.weight", trunk, layer));
    if (convolution != nullptr) return convolution->shape.size() == 3 && convolution->shape.back() == 1;
  }
  return false;
}

}  // namespace

void undo_mlx_names(TensorStore& tensors) { tensors.rename(name_outside_mlx); }

bool qwen3_5_norms_hold_one(const TensorStore& tensors, const std::string& trunk, int layers) {
  return has_mlx_convolutions(tensors, trunk, layers);
}

// Trained, w stays near 0 on the whole in these norms, which is not so of every norm.
bool flash_next_norms_hold_one(TensorStore& tensors, const std::string& trunk, const Config& config) {
  const Config text = config.text_model();
  const int layers = text.count("num_hidden_layers");
  if (has_mlx_lm_table(tensors, config)) return true;
  if (!config.has("quantization") && !has_mlx_convolutions(tensors, trunk, layers)) return false;
  const int64_t width = int64_t{text.count("hc_count")} * text.size("hidden_size");
  std::vector<double> means;
  for (int layer = 0; layer < layers; ++layer) {
    const std::string name = fmt::format("{}layers.{}.attn_hyper_connection.hc_norm.weight", trunk, layer);
    const std::vector<float> weight = tensors.take_floats(name, {width});
    means.push_back(std::accumulate(weight.begin(), weight.end(), 0.0) / static_cast<double>(width));
    if (!std::isfinite(means.back())) fail("tensor {}: expected finite numbers", name);
  }
  std::ranges::sort(means);
  const double median = (means[(layers - 1) / 2] + means[layers / 2]) / 2;
  const int64_t high = std::ranges::count_if(means, [](double mean) { return mean > 0.5; });
  if (10 * high >= int64_t{9} * layers && median >= 0.75 && median <= 1.5) return true;
  if (10 * high <= layers && median >= -0.5 && median <= 0.25) return false;
  fail(
      "cannot tell whether this MLX checkpoint's norms hold w or 1 + w: the means of attn_hyper_connection.hc_norm "
      "have "
      "a median of {:.2f}, and {} of {} are above 0.5",
      median, high, layers);
}

}  // namespace lockstep
