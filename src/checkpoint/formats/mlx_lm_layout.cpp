#include "checkpoint/formats/mlx_lm_layout.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "checkpoint/formats/matrices.h"

namespace lockstep {
namespace {

std::string ngram_prefix(int layer_id) {
  return fmt::format("model.layers.{}.ple.ple_embedding.", int64_t{layer_id} - 1);
}

// The last rows of input_mix_weight_down are block_inject_weight.
void cut_off_gates(TensorStore& tensors, const std::string& connection, const Config& text) {
  const int rank = text.size("hc_lowrank");
  const int streams = text.count("hc_count");
  if (has_matrix(tensors, connection + ".block_inject_weight")) return;
  for (const char* part : {"weight", "scales", "biases"}) {
    const std::string name = fmt::format("{}.input_mix_weight_down.{}", connection, part);
    const Tensor* joined = tensors.find(name);
    if (joined == nullptr) continue;
    if (joined->shape.size() != 2 || joined->shape.front() != rank + streams) {
      fail("tensor {}: expected {} + {} rows, the last for block_inject_weight, found the shape {}", name, rank,
           streams, format_shape(joined->shape));
    }
    const size_t row_bytes = joined->bytes.size_bytes / (rank + streams);
    const auto rows_of = [whole = *joined, row_bytes](int first, int rows) {
      return Tensor{
          whole.type, {rows, whole.shape.back()}, {whole.bytes.mapped + first * row_bytes, {}, rows * row_bytes}};
    };
    tensors.add(fmt::format("{}.block_inject_weight.{}", connection, part), rows_of(rank, streams));
    tensors.replace(name, rows_of(0, rank));
  }
}

bool is_prime(int64_t number) {
  for (int64_t divisor = 2; divisor * divisor <= number; ++divisor) {
    if (number % divisor == 0) return false;
  }
  return number > 1;
}

// `ordinal` counts the layers that have n-grams. Each takes the next primes, and a seed of its own.
std::vector<int64_t> hash_multipliers(const Config& text, uint64_t ordinal) {
  constexpr uint64_t kSeedStep = 10007;
  const uint64_t seed = static_cast<uint64_t>(text.integer("seed", 1234)) + kSeedStep * ordinal;
  const uint64_t bound = INT64_MAX / (int64_t{2} * text.size("vocab_size"));
  std::vector<int64_t> multipliers(text.count("ngram_size"));
  // recipe_random(seed, i) is output i of SplitMix64.
  for (size_t i = 0; i < multipliers.size(); ++i) {
    multipliers[i] = static_cast<int64_t>(2 * (recipe_random(seed, i + 1) % bound) + 1);
  }
  return multipliers;
}

void add_if_absent(TensorStore& tensors, const std::string& name, const std::vector<int64_t>& values) {
  if (tensors.has(name) || values.empty()) return;
  tensors.add_copy(name, ElementType::kI64, {std::ssize(values)}, std::as_bytes(std::span(values)));
}

void add_hash_constants(TensorStore& tensors, const Config& text) {
  std::vector<int> layer_ids = text.integers("ple_layer_ids");
  std::ranges::sort(layer_ids);
  if (layer_ids.empty()) return;
  const int heads = (text.count("ngram_size") - 1) * text.count("heads_per_ngram");
  int64_t prime = text.count("ngram_vocab_size_base", 20'000'000, INT32_MAX) - 1;
  for (size_t ordinal = 0; ordinal < layer_ids.size(); ++ordinal) {
    const std::string prefix = ngram_prefix(layer_ids[ordinal]);
    std::vector<int64_t> sizes;
    for (int head = 0; head < heads; ++head) {
      while (!is_prime(++prime)) {
      }
      const std::string name = fmt::format("{}ngram_embedding.{}.weight", prefix, head);
      const Shape& shape = tensors.take(name).shape;
      if (shape.empty() || shape.front() != prime) {
        fail("tensor {}: expected {} rows, from ngram_vocab_size_base, found the shape {}", name, prime,
             format_shape(shape));
      }
      sizes.push_back(prime);
    }
    std::vector<int64_t> offsets(sizes.size());
    std::exclusive_scan(sizes.begin(), sizes.end(), offsets.begin(), int64_t{0});
    add_if_absent(tensors, prefix + "layer_multipliers", hash_multipliers(text, ordinal));
    add_if_absent(tensors, prefix + "ngram_heads_vocab_sizes", sizes);
    add_if_absent(tensors, prefix + "ngram_heads_offsets", offsets);
  }
}

}  // namespace

bool has_mlx_lm_table(const TensorStore& tensors, const Config& config) {
  return std::ranges::any_of(config.text_model().integers("ple_layer_ids"),
                             [&](int id) { return tensors.has(ngram_prefix(id) + "ngram_embedding.0.weight"); });
}

void undo_mlx_lm_layout(TensorStore& tensors, const Config& config) {
  if (!has_mlx_lm_table(tensors, config)) return;
  const Config text = config.text_model();
  const int layers = text.count("num_hidden_layers");
  for (int layer = 0; layer <= layers; ++layer) {
    const std::string prefix = layer < layers ? fmt::format("model.layers.{}.", layer) : "mtp.layers.0.";
    for (const char* connection : {"attn_hyper_connection", "mlp_hyper_connection"}) {
      cut_off_gates(tensors, prefix + connection, text);
    }
  }
  add_hash_constants(tensors, text);
}

}  // namespace lockstep
