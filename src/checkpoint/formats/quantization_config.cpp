#include "checkpoint/formats/quantization_config.h"

#include <strings.h>

#include <algorithm>
#include <array>

#include "checkpoint/formats/exl3.h"

namespace lockstep {
namespace {

struct PackingName {
  std::string_view name;
  std::optional<AffinePacking> packing;  // none where the tensors have compressed-tensors' names, or are FP8
};

constexpr std::array<PackingName, 11> kAutoRoundPackings = {{{"auto_round:auto_gptq", AffinePacking::kGptq},
                                                             {"auto_round:gptq", AffinePacking::kGptq},
                                                             {"auto", AffinePacking::kGptq},
                                                             {"auto_round", AffinePacking::kGptqV2},
                                                             {"auto_round:gptqmodel", AffinePacking::kGptqV2},
                                                             {"auto_round:auto_awq", AffinePacking::kAwq},
                                                             {"auto_round:awq", AffinePacking::kAwq},
                                                             {"auto_round:llm_compressor", {}},
                                                             {"auto_round:fp8", {}},
                                                             {"auto_round:fp8_static", {}},
                                                             {"auto_round:mlx", {}}}};

std::optional<AffinePacking> auto_round_packing(const Config& quantization) {
  // The first has MXFP4's tensors, and the others need a step on the activations.
  if (quantization.text("data_type", "").starts_with("mx_int"))
    quantization.refuse("data_type", "int, fp, mx_fp or nv_fp");
  for (const char* key : {"rotation_config", "spinquant_config"}) {
    if (quantization.has(key)) quantization.refuse(key, "nothing, since rotated weights are not served");
  }
  const std::string format = quantization.text("packing_format", "auto");
  const auto* found = std::ranges::find(kAutoRoundPackings, format, &PackingName::name);
  if (found == kAutoRoundPackings.end()) {
    quantization.refuse("packing_format",
                        "auto_round, alone or with :auto_gptq, :gptqmodel, :auto_awq or :llm_compressor");
  }
  return found->packing;
}

AffinePacking gptq_packing(const Config& quantization) {
  const char* key = quantization.has("checkpoint_format") ? "checkpoint_format" : "format";
  const std::string format = quantization.text(key, "gptq");
  if (format != "gptq" && format != "gptq_v2") quantization.refuse(key, "gptq or gptq_v2");
  return format == "gptq" ? AffinePacking::kGptq : AffinePacking::kGptqV2;
}

AffinePacking awq_packing(const Config& quantization) {
  for (const char* key : {"version", "format"}) {
    if (strcasecmp(quantization.text(key, "gemm").c_str(), "gemm") != 0) quantization.refuse(key, "gemm");
  }
  if (quantization.integer("bits", 4) != 4) quantization.refuse("bits", "4 for AWQ");
  return AffinePacking::kAwq;
}

std::optional<AffinePacking> read_qweight_packing(const Config& quantization) {
  const std::string method = quantization.text("quant_method", "");
  if (method == "exl2" || method == "bitsandbytes") {
    quantization.refuse("quant_method",
                        "BF16, FP8, NVFP4, MXFP4, MXFP8, GPTQ, AWQ, EXL3, compressed-tensors or MLX affine weights");
  }
  if (method == "gptq") return gptq_packing(quantization);
  if (method == "awq") return awq_packing(quantization);
  return method.ends_with("auto-round") ? auto_round_packing(quantization) : std::nullopt;
}

// Some multimodal checkpoints keep it with their text model.
std::optional<Config> find_quantization(const Config& config) {
  for (const Config& section : {config, config.text_model()}) {
    if (section.has("quantization_config")) return section.section("quantization_config");
  }
  return std::nullopt;
}

void expect_known_scale_encoding(const Config& section) {
  if (section.text("weight_scale_encoding", "csf") != "csf") section.refuse("weight_scale_encoding", "\"csf\"");
}

}  // namespace

void refuse_unserved_formats(const Config& config) {
  for (const Config& section : {config, config.text_model()}) {
    if (section.has("ple_storage")) {
      section.refuse("ple_storage", "nothing, since the n-gram table must be among the checkpoint's tensors");
    }
  }
  const std::optional<Config> quantization = find_quantization(config);
  if (!quantization) return;
  read_qweight_packing(*quantization);
  expect_known_scale_encoding(*quantization);
  std::ranges::for_each(quantization->sections("quantized_layers"), expect_known_scale_encoding);
}

bool is_exl3(const Config& config) {
  const std::optional<Config> quantization = find_quantization(config);
  return quantization && quantization->text("quant_method", "") == "exl3";
}

void apply_quantization_config(TensorStore& tensors, const Config& config) {
  refuse_unserved_formats(config);
  if (is_exl3(config)) undo_exl3_layout(tensors);
  const std::optional<Config> quantization = find_quantization(config);
  const std::optional<AffinePacking> packing = quantization ? read_qweight_packing(*quantization) : std::nullopt;
  if (!packing) return;
  tensors.set_qweight_packing(*packing);
  // Where g_idx can be read, it decides.
  if (tensors.is_headers_only() && quantization->flag("desc_act", false) &&
      !quantization->flag("static_groups", false) && quantization->integer("group_size", 0) > 0) {
    quantization->refuse("desc_act", "false, since weights in activation order are not served");
  }
}

}  // namespace lockstep
