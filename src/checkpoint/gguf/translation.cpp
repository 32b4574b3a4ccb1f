#include "checkpoint/gguf/translation.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "checkpoint/blocks/blocks.h"
#include "checkpoint/gguf/settings.h"

namespace lockstep {
namespace {

using ModuleNames = std::pair<const char*, const char*>;  // in the file, and in a checkpoint

constexpr ModuleNames kLayerMatrices[] = {{"attn_v", "self_attn.v_proj"},
                                          {"attn_output", "self_attn.o_proj"},
                                          {"indexer.q_proj", "self_attn.indexer.index_qk_proj"},
                                          {"indexer.k_proj", "self_attn.indexer.index_qk_proj.tail"},
                                          {"ffn_gate", "mlp.gate_proj"},
                                          {"ffn_up", "mlp.up_proj"},
                                          {"ffn_down", "mlp.down_proj"},
                                          {"ffn_gate_inp", "mlp.gate"},
                                          {"ffn_gate_inp_shexp", "mlp.shared_expert_gate"},
                                          {"ffn_gate_shexp", "mlp.shared_expert.gate_proj"},
                                          {"ffn_up_shexp", "mlp.shared_expert.up_proj"},
                                          {"ffn_down_shexp", "mlp.shared_expert.down_proj"},
                                          {"ple_key", "ple.key_proj"},
                                          {"ple_value", "ple.value_proj"},
                                          {"ple_conv1d", "ple.conv1d"},
                                          {"ssm_norm", "linear_attn.norm"}};

constexpr ModuleNames kLayerNorms[] = {{"attn_norm", "input_layernorm"},
                                       {"ffn_norm", "post_attention_layernorm"},
                                       {"post_attention_norm", "post_attention_layernorm"},
                                       {"attn_q_norm", "self_attn.q_norm"},
                                       {"attn_k_norm", "self_attn.k_norm"},
                                       {"indexer.q_norm", "self_attn.indexer.q_layernorm"},
                                       {"indexer.k_norm", "self_attn.indexer.k_layernorm"},
                                       {"ple_norm_key", "ple.norm_key"},
                                       {"ple_norm_query", "ple.norm_query"},
                                       {"ple_norm_conv", "ple.norm_conv"}};

// The layer that a tensor belongs to, or -1.
int block_number(std::string_view name) {
  int number = -1;
  if (name.starts_with("blk.")) std::from_chars(name.data() + 4, name.data() + name.size(), number);
  return number;
}

// Each function takes a module's name in the file and in a checkpoint, and does nothing if the file lacks it. The model
// then says what it misses.
class Translation {
 public:
  Translation(const Config& config, TensorStore& from, TensorStore& to) : config_(config), from_(from), to_(to) {}

  void matrix(const std::string& stored, const std::string& module, RowOrder order = {}) {
    if (const std::optional<Matrix> whole = take(stored)) add(module, *whole, order);
  }

  // The file has added the 1 that these families add to a norm's weights. Taking it off again rounds nothing.
  void norm(const std::string& stored, const std::string& module) {
    const std::string type = config_.text("model_type");
    const float added = type == "llama" || type == "qwen3" ? 0 : 1;
    values(stored + ".weight", module + ".weight", {}, [&](float value) { return value - added; });
  }

  void connection(const std::string& stored, const std::string& module) {
    if (!config_.has("hc_count")) return;
    norm(stored + "_norm", module + ".hc_norm");
    matrix(stored + "_up", module + ".input_mix_weight_up");
    pair(stored + "_down_inject", config_.size("hc_lowrank"), {stored + "_down", module + ".input_mix_weight_down"},
         {stored + "_inject", module + ".block_inject_weight"});
  }

  void layer(int number, const std::string& prefix) {
    const std::string block = fmt::format("blk.{}.", number);
    for (const auto& [stored, module] : kLayerMatrices) matrix(block + stored, prefix + module);
    for (const auto& [stored, module] : kLayerNorms) norm(block + stored, prefix + module);
    // In Llama's files, the two halves of each head alternate.
    const RowOrder turned =
        config_.text("model_type") == "llama" ? RowOrder{0, 2, config_.size("head_dim") / 2, 1} : RowOrder{};
    matrix(block + "attn_q", prefix + "self_attn.q_proj", turned);
    matrix(block + "attn_k", prefix + "self_attn.k_proj", turned);
    if (from_.has(block + "ssm_a")) {
      if (config_.has("linear_num_key_heads")) deltanet(block, prefix + "linear_attn.");
    } else if (const std::optional<Matrix> joined = take(block + "attn_qkv")) {
      const int64_t keys = int64_t{config_.size("num_key_value_heads")} * config_.size("head_dim");
      const int64_t queries = joined->rows() - 2 * keys;
      if (queries < 1)
        fail("tensor {}attn_qkv.weight: expected more than {} rows, found {}", block, 2 * keys, joined->rows());
      add(prefix + "self_attn.q_proj", joined->cut(0, queries), turned);
      add(prefix + "self_attn.k_proj", joined->cut(queries, keys), turned);
      add(prefix + "self_attn.v_proj", joined->cut(queries + keys, keys));
    }
    connection(block + "hc_attn", prefix + "attn_hyper_connection");
    connection(block + "hc_ffn", prefix + "mlp_hyper_connection");
    if (!config_.has("num_experts")) return;
    const std::string experts = prefix + "mlp.experts.";
    bank(block + "ffn_gate_up_exps", experts, {"gate_proj", "up_proj"});
    bank(block + "ffn_gate_exps", experts, {"gate_proj"});
    bank(block + "ffn_up_exps", experts, {"up_proj"});
    bank(block + "ffn_down_exps", experts, {"down_proj"});
  }

  // Flash Next's two products lie side by side. They only draft, so they may be rounded to bf16.
  void split_columns(const std::string& stored, const std::array<const char*, 2>& modules) {
    const std::optional<Matrix> whole = take(stored);
    if (!whole) return;
    const int64_t width = config_.size("hidden_size");
    const std::vector<float> both = from_.take_floats(stored + ".weight", {width, 2 * width});
    std::vector<float> own(both.size() / 2);
    for (size_t side = 0; side < modules.size(); ++side) {
      for (size_t at = 0; at < own.size(); ++at)
        own[at] = both[(at / width * 2 + side) * width + at % width] * whole->scales.front();
      add_floats(to_, fmt::format("{}.weight", modules.at(side)), {width, width}, own);
    }
  }

  void ngram_table(const GgufFile& file) {
    for (const int id : config_.integers("ple_layer_ids")) {
      const std::string prefix = fmt::format("model.layers.{}.ple.ple_embedding.", id - 1);
      matrix("per_layer_token_embd", prefix + "ngram_embedding");
      for (const auto& [key, name] : {ModuleNames{"layer_multipliers", "layer_multipliers"},
                                      {"head_vocab_sizes", "ngram_heads_vocab_sizes"},
                                      {"head_offsets", "ngram_heads_offsets"}}) {
        const std::vector<int64_t> numbers = file.integers(fmt::format("qwen4exp.ple.{}", key));
        if (numbers.empty()) file.refuse(fmt::format("qwen4exp.ple.{}", key), "a list of integers");
        to_.add_copy(prefix + name, ElementType::kI64, {std::ssize(numbers)}, std::as_bytes(std::span(numbers)));
      }
    }
  }

 private:
  struct Matrix {
    Tensor tensor;
    std::vector<float> scales = {1};  // one, or one for each expert
    bool is_scaled = false;

    [[nodiscard]] int64_t columns() const { return tensor.shape.empty() ? 1 : tensor.shape.back(); }
    [[nodiscard]] int64_t rows() const {
      return std::accumulate(tensor.shape.begin(), tensor.shape.end(), int64_t{1}, std::multiplies()) / columns();
    }
    [[nodiscard]] Matrix cut(int64_t first, int64_t count, size_t expert = 0) const {
      Matrix part{tensor, {scales[expert % scales.size()]}, is_scaled};
      part.tensor.shape = {count, columns()};
      part.tensor.bytes.mapped += tensor.bytes_of(first * columns());
      part.tensor.bytes.size_bytes = tensor.bytes_of(count * columns());
      return part;
    }
  };
  struct Half {
    std::string stored;
    std::string module;
    RowOrder order = {};
  };

  std::optional<Matrix> take(const std::string& stored, int experts = 1) {
    if (!from_.has(stored + ".weight")) return std::nullopt;
    Matrix whole{from_.take(stored + ".weight")};
    if (const Tensor* scales = from_.find(stored + ".scale")) {
      whole.scales = from_.take_floats(stored + ".scale", {same_shape(scales->shape, {}) ? 1 : experts});
      whole.is_scaled = true;
    }
    return whole;
  }

  void add(const std::string& module, Matrix matrix, RowOrder order = {}) {
    if (!order.suits(matrix.rows()))
      fail("tensor {}.weight: its {} rows are not those of whole heads", module, matrix.rows());
    matrix.tensor.row_order = order;
    to_.add(module + ".weight", matrix.tensor);
    const bool is_fp8 = matrix.tensor.type == ElementType::kE4m3;
    if (is_fp8 || matrix.is_scaled || matrix.tensor.block == kNvfp4Blocks)
      add_floats(to_, module + (is_fp8 ? ".weight_scale" : ".weight_scale_2"), {}, matrix.scales);
  }

  // Two matrices that newer files join, the first's rows above the second's.
  void pair(const std::string& joined, int64_t first_rows, const Half& first, const Half& second) {
    for (const Half* half : {&first, &second}) matrix(half->stored, half->module, half->order);
    const std::optional<Matrix> whole = take(joined);
    if (!whole) return;
    if (whole->rows() <= first_rows)
      fail("tensor {}.weight: expected more than {} rows, found {}", joined, first_rows, whole->rows());
    add(first.module, whole->cut(0, first_rows), first.order);
    add(second.module, whole->cut(first_rows, whole->rows() - first_rows), second.order);
  }

  void bank(const std::string& stored, const std::string& prefix, std::initializer_list<const char*> parts) {
    constexpr int64_t kMostExpertTensors = 1 << 18;
    const int experts = config_.count("num_experts");
    const std::optional<Matrix> whole = take(stored, experts);
    if (!whole) return;
    expert_tensors_ += experts;
    if (expert_tensors_ > kMostExpertTensors)
      fail("tensor {}.weight: the file has more than {} experts' matrices", stored, kMostExpertTensors);
    const int64_t rows = whole->rows() / experts / std::ssize(parts);
    from_.take(stored + ".weight", {experts, std::ssize(parts) * rows, whole->columns()});
    int64_t first = 0;
    for (int expert = 0; expert < experts; ++expert) {
      for (const char* part : parts)
        add(fmt::format("{}{}.{}", prefix, expert, part), whole->cut(std::exchange(first, first + rows), rows, expert));
    }
  }

  template <typename Change>
  void values(const std::string& stored, const std::string& name, RowOrder order, const Change& change) {
    constexpr size_t kMostBytes = size_t{16} << 20;
    const Tensor* tensor = from_.find(stored);
    if (tensor == nullptr) return;
    const int64_t rows = tensor->shape.empty() ? 1 : tensor->shape.front();
    if (tensor->bytes.size_bytes > kMostBytes || !order.suits(rows))
      fail("tensor {}: its shape {} does not suit the model", stored, format_shape(tensor->shape));
    const std::vector<float> all = from_.take_floats(stored, tensor->shape);
    const size_t columns = all.size() / rows;
    std::vector<float> changed(all.size());
    for (size_t at = 0; at < all.size(); ++at)
      changed[at] = change(all[order.stored(static_cast<int>(at / columns)) * columns + at % columns]);
    add_floats(to_, name, tensor->shape, changed);
  }

  // The file lists the first value head of every key head, then the second of each, and so on. Rows are put back as
  // they are loaded. A block may span two heads of out_proj's columns, so those stay.
  void deltanet(const std::string& block, const std::string& prefix) {
    const int key_heads = config_.count("linear_num_key_heads");
    const int value_heads = config_.count("linear_num_value_heads");
    const int width = config_.count("linear_value_head_dim");
    const int keys = 2 * key_heads * config_.count("linear_key_head_dim");
    const auto heads = [&](int first, int rows) { return RowOrder{first, key_heads, value_heads / key_heads, rows}; };
    pair(block + "attn_qkv_gate", keys + int64_t{value_heads} * width,
         {block + "attn_qkv", prefix + "in_proj_qkv", heads(keys, width)},
         {block + "attn_gate", prefix + "in_proj_z", heads(0, width)});
    pair(block + "ssm_beta_alpha", value_heads, {block + "ssm_beta", prefix + "in_proj_b", heads(0, 1)},
         {block + "ssm_alpha", prefix + "in_proj_a", heads(0, 1)});
    values(block + "ssm_conv1d.weight", prefix + "conv1d.weight", heads(keys, width), std::identity());
    values(block + "ssm_dt.bias", prefix + "dt_bias", heads(0, 1), std::identity());
    values(block + "ssm_a", prefix + "A_log", heads(0, 1), [&](float value) {
      if (!(value <= 0)) fail("tensor {}ssm_a: expected no number above 0, found {}", block, value);
      return static_cast<float>(std::log(-double{value}));
    });
    if (std::optional<Matrix> out = take(block + "ssm_out")) {
      out->tensor.has_dealt_heads = true;
      add(prefix + "out_proj", *out);
    }
  }

  const Config& config_;
  TensorStore& from_;
  TensorStore& to_;
  int64_t expert_tensors_ = 0;
};

// `is_ours` picks the tensors that must all have been taken.
template <typename IsOurs>
void expect_all_translated(const TensorStore& from, const IsOurs& is_ours) {
  for (const std::string_view name : from.unused()) {
    if (is_ours(name) && !name.ends_with(".input_scale"))
      fail("tensor {}: not part of the model that the file's keys describe", name);
  }
}

}  // namespace

void add_floats(TensorStore& to, const std::string& name, Shape shape, std::span<const float> values) {
  to.add_copy(name, ElementType::kF32, std::move(shape), std::as_bytes(values));
}

void translate_gguf_trunk(const GgufFile& file, const Config& config, TensorStore& from, TensorStore& to) {
  const int layers = gguf_trunk_layers(file);
  const int64_t blocks = file.integer(gguf_architecture(file) + ".block_count");
  Translation translation(config, from, to);
  translation.matrix("token_embd", "model.embed_tokens");
  translation.matrix("output", "lm_head");
  translation.norm("output_norm", "model.norm");
  translation.connection("output_hc", "model.hyper_connection_mixer");
  translation.ngram_table(file);
  for (int number = 0; number < layers; ++number) translation.layer(number, fmt::format("model.layers.{}.", number));
  expect_all_translated(
      from, [&](std::string_view name) { return block_number(name) < layers || block_number(name) >= blocks; });
}

void translate_gguf_head(int number, const Config& config, TensorStore& from, TensorStore& to) {
  const std::string own = fmt::format("blk.{}.nextn.", number);
  Translation translation(config, from, to);
  translation.layer(number, "mtp.layers.0.");
  translation.norm(own + "enorm", "mtp.pre_fc_norm_embedding");
  translation.norm(own + "hnorm", "mtp.pre_fc_norm_hidden");
  translation.norm(own + "shared_head_norm", "mtp.norm");
  translation.connection(own + "hc_head", "mtp.hyper_connection_mixer");
  if (config.has("hc_count")) {
    translation.split_columns(own + "eh_proj", {"mtp.fc_embedding", "mtp.fc_hidden"});
  } else {
    translation.matrix(own + "eh_proj", "mtp.fc");
  }
  // The trunk's embedding and lm_head serve it, whatever copies it has.
  expect_all_translated(from, [&](std::string_view name) {
    return block_number(name) == number && !name.starts_with(own + "embed_tokens.") &&
           !name.starts_with(own + "shared_head_head.");
  });
}

}  // namespace lockstep
