#include "checkpoint/quantize/quantize_layout.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "checkpoint/formats/matrices.h"

namespace lockstep {
namespace {

constexpr std::string_view kExpertsPart = ".experts.";
constexpr std::string_view kTablePart = ".ngram_embedding";
constexpr std::string_view kVisionStart = "model.visual.";

bool mentions(std::string_view name, std::string_view part) { return name.find(part) != std::string_view::npos; }
std::string before_last_dot(const std::string& name) { return name.substr(0, name.rfind('.')); }
std::string after_last_dot(const std::string& name) { return name.substr(name.rfind('.') + 1); }

// The module whose one global scale this one shares.
std::string joined_name(const std::string& module) {
  std::string parent = before_last_dot(module);
  const std::string part = after_last_dot(module);
  if (part.starts_with("shard_")) return parent;
  if (part == "q_proj" || part == "k_proj" || part == "v_proj" || part.starts_with("in_proj_")) return parent + ".in";
  if (part == "index_qk_proj") return before_last_dot(parent) + ".in";
  if (part == "gate_proj" || part == "up_proj" || part == "key_proj" || part == "value_proj") return parent + ".in";
  return module;
}

void refuse_unless_original(const std::string& name, const Tensor& tensor) {
  const bool is_wide = tensor.type == ElementType::kBf16 || tensor.type == ElementType::kF16 ||
                       tensor.type == ElementType::kF32 || tensor.type == ElementType::kI64;
  if (!is_wide && !name.starts_with(kVisionStart)) {
    fail("tensor {} is {}: the model is quantized already; start from its BF16 release", name,
         element_name(tensor.type));
  }
  if (name.starts_with("language_model.") || (name.ends_with("conv1d.weight") && tensor.shape.back() == 1)) {
    fail("tensor {}: the model is in MLX's layout; start from its BF16 release", name);
  }
}

// mlx-lm knows a family by one name, even where its text model was saved alone, and reads no layer_types.
void describe_for_mlx(const Config& source, nlohmann::json& config) {
  const std::string type = source.text("model_type");
  config["model_type"] = type.substr(0, type.rfind("_text"));
  const std::vector<std::string> layers = source.text_model().texts("layer_types");
  const auto attention = std::ranges::find(layers, "full_attention");
  if (!type.starts_with("qwen3_5") || attention == layers.end()) return;
  nlohmann::json& text_config = source.has("text_config") ? config["text_config"] : config;
  text_config.emplace("full_attention_interval", attention - layers.begin() + 1);
}

const char* modelopt_algorithm(QuantizedFormat format) {
  return format == QuantizedFormat::kNvfp4 ? "W4A16_NVFP4" : "MXFP8";
}

}  // namespace

int QuantizeOptions::group() const {
  if (is_affine()) return affine_group;
  return format == QuantizedFormat::kNvfp4 ? kNvfp4Group : kMxfp8Group;
}

QuantizedLayout::QuantizedLayout(const TensorStore& tensors, const Config& config, const QuantizeOptions& options)
    : config_(config), options_(options), model_type_(config.text("model_type")) {
  // A tied lm_head has no tensor, and a reader must not look for its scales.
  if (!tensors.has("lm_head.weight")) wide_modules_.insert("lm_head");
  for (const std::string& name : tensors.names()) add_tensor(name, *tensors.find(name));
  std::ranges::stable_sort(conversions_, {}, &Conversion::joined);
}

void QuantizedLayout::add_tensor(const std::string& name, const Tensor& tensor) {
  refuse_unless_original(name, tensor);
  report_.source_bytes += tensor.bytes.size_bytes;
  const bool is_vision = name.starts_with(kVisionStart);
  if (is_vision && options_.is_affine()) {  // MLX's text models have no place for it
    report_.dropped_vision = true;
    return;
  }
  if (is_vision) wide_modules_.insert("model.visual*");
  const size_t experts_at = name.find(kExpertsPart);
  const bool is_fused = experts_at != std::string::npos && tensor.shape.size() == 3;
  if (is_vision ||
      !(is_fused || (tensor.shape.size() == 2 && name.ends_with(".weight") && !mentions(name, "conv1d")))) {
    return add_vector(name, tensor);
  }

  Conversion matrix{name, &tensor, 0, tensor.shape[tensor.shape.size() - 2], tensor.shape.back()};
  const std::string module = before_last_dot(name);
  if (experts_at == std::string::npos) return add_matrix(matrix, module);
  const std::string mlp = name.substr(0, experts_at);
  if (!is_fused) {
    return add_expert(matrix, mlp, std::stoll(after_last_dot(before_last_dot(module))), after_last_dot(module));
  }
  const bool is_gated = name.ends_with("gate_up_proj");
  const auto parts = is_gated ? std::vector{"gate_proj", "up_proj"} : std::vector{"down_proj"};
  matrix.rows /= std::ssize(parts);
  for (int64_t expert = 0; expert < tensor.shape.front(); ++expert) {
    for (const char* part : parts) {
      add_expert(matrix, mlp, expert, part);
      matrix.source_row += matrix.rows;
    }
  }
}

// In MLX's layout a convolution is [C, 4, 1], the same bytes. For Qwen3.5 that also says that norms hold 1 + w. Flash
// Next's may hold either, and w loses no bits.
void QuantizedLayout::add_vector(const std::string& name, const Tensor& tensor) {
  Conversion vector{name, &tensor, 0, static_cast<int64_t>(tensor.bytes.size_bytes / element_bytes(tensor.type))};
  vector.output = layout_name(name);
  Shape shape = tensor.shape;
  ElementType type = tensor.type;
  if (options_.is_affine() && name.ends_with("conv1d.weight")) shape = {shape.front(), shape.back(), 1};
  if (options_.is_affine() && model_type_.starts_with("qwen3_5") && mentions(name, "norm") &&
      !name.ends_with("linear_attn.norm.weight")) {
    vector.encoding = Encoding::kAddOne;
    type = ElementType::kBf16;
  }
  declare(vector.output, type, std::move(shape));
  conversions_.push_back(std::move(vector));
}

void QuantizedLayout::add_expert(Conversion matrix, const std::string& mlp, int64_t expert, const std::string& part) {
  if (!options_.is_affine()) return add_matrix(std::move(matrix), fmt::format("{}.experts.{}.{}", mlp, expert, part));
  matrix.output_row = expert * matrix.rows;
  add_matrix(std::move(matrix), mlp + ".switch_mlp." + part, config_.text_model().count("num_experts"));
}

void QuantizedLayout::add_matrix(Conversion matrix, const std::string& module, int64_t experts) {
  const std::string name = layout_name(module);
  const auto declare_part = [&](const std::string& part, ElementType type, int64_t columns) {
    declare(name + part, type, experts > 0 ? Shape{experts, matrix.rows, columns} : Shape{matrix.rows, columns});
    return name + part;
  };
  const bool is_table = mentions(module, kTablePart);
  const bool is_fp8 = is_table && options_.format == QuantizedFormat::kMxfp8;  // vLLM cannot read an MXFP8 table
  const int64_t groups = matrix.columns / options_.group();
  const size_t bytes_before = report_.written_bytes;
  if (stays_wide(module) || (!is_fp8 && matrix.columns % options_.group() != 0)) {
    matrix.output = declare_part(".weight", matrix.source->type, matrix.columns);
    if (wide_modules_.insert(name).second && !stays_wide(module)) report_.misfits.push_back(name);
    return conversions_.push_back(std::move(matrix));
  }
  matrix.joined = joined_name(module);
  const std::string scaled = is_table ? matrix.joined : module;
  if (options_.is_affine()) {
    matrix.encoding = Encoding::kAffine;
    matrix.output = declare_part(".weight", ElementType::kU32, matrix.columns * options_.affine_bits() / 32);
    matrix.scales = declare_part(".scales", ElementType::kBf16, groups);
    matrix.biases = declare_part(".biases", ElementType::kBf16, groups);
  } else if (options_.format == QuantizedFormat::kNvfp4) {
    matrix.encoding = Encoding::kNvfp4;
    matrix.output = declare_part(".weight", ElementType::kU8, matrix.columns / 2);
    matrix.scales = declare_part(".weight_scale", ElementType::kE4m3, groups);
    matrix.global_scale = scaled + ".weight_scale_2";
  } else if (is_fp8) {
    matrix.encoding = Encoding::kFp8;
    matrix.output = declare_part(".weight", ElementType::kE4m3, matrix.columns);
    matrix.global_scale = scaled + ".weight_scale";
  } else {
    matrix.encoding = Encoding::kMxfp8;
    matrix.output = declare_part(".weight", ElementType::kE4m3, matrix.columns);
    matrix.scales = declare_part(".weight_scale", ElementType::kU8, groups);
  }
  if (!matrix.global_scale.empty()) declare(matrix.global_scale, ElementType::kF32, {});
  report_.quantized_weights += matrix.rows * matrix.columns;
  report_.quantized_bytes += report_.written_bytes - bytes_before;
  conversions_.push_back(std::move(matrix));
}

// As in the releases. A router's rounding would change which experts run.
bool QuantizedLayout::stays_wide(const std::string& module) const {
  if (module.ends_with(".mlp.gate")) return true;
  if (options_.is_affine() || mentions(module, kTablePart)) return false;
  if (module == "lm_head" || module.ends_with(".embed_tokens")) return !options_.embeddings;
  return mentions(module, ".ple.") || !mentions(after_last_dot(module), "_proj");
}

// MLX keeps the text model of a multimodal family under language_model, whether or not its source did.
std::string QuantizedLayout::layout_name(const std::string& name) const {
  constexpr std::string_view kInner = "model.language_model.";
  if (!options_.is_affine() || model_type_.starts_with("llama") || model_type_ == "qwen3") return name;
  return "language_model." + (name.starts_with(kInner) ? "model." + name.substr(kInner.size()) : name);
}

void QuantizedLayout::declare(const std::string& name, ElementType type, Shape shape) {
  if (!declared_.insert(name).second) return;  // a stack's, or a table's global scale
  headers_.push_back({name, type, std::move(shape)});
  report_.written_bytes += headers_.back().size_bytes();
}

std::string QuantizedLayout::config_json() const {
  nlohmann::json config = config_.json();
  nlohmann::json& section = config["quantization_config"];
  if (options_.is_affine()) {
    section = {{"group_size", options_.group()}, {"bits", options_.affine_bits()}, {"mode", "affine"}};
    config["quantization"] = section;
    describe_for_mlx(config_, config);
    return config.dump(2) + "\n";
  }
  section = {{"quant_method", "modelopt"},
             {"quant_algo", modelopt_algorithm(options_.format)},
             {"ignore", wide_modules_},
             {"producer", {{"name", "lockstep"}}}};
  if (options_.format == QuantizedFormat::kNvfp4) {
    section["config_groups"]["group_0"] = {
        {"weights", {{"dynamic", false}, {"num_bits", 4}, {"type", "float"}, {"group_size", kNvfp4Group}}},
        {"targets", nlohmann::json::array({"Linear"})}};
  }
  return config.dump(2) + "\n";
}

std::string QuantizedLayout::modelopt_json() const {
  const nlohmann::json quantization = {{"quant_algo", modelopt_algorithm(options_.format)},
                                       {"kv_cache_quant_algo", nullptr},
                                       {"group_size", options_.group()},
                                       {"exclude_modules", wide_modules_}};
  return nlohmann::json({{"producer", {{"name", "lockstep"}}}, {"quantization", quantization}}).dump(2) + "\n";
}

}  // namespace lockstep
