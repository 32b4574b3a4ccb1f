#include "models/packer.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "checkpoint/formats/safetensors.h"
#include "models/integer_packer.h"

namespace lockstep {
namespace {

// The values of the codes with no sign, rising.
const std::vector<float>& e2m1_values() {
  static const std::vector<float> values = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return values;
}

const std::vector<float>& e4m3_values() {
  static const std::vector<float> values = [] {
    std::vector<float> all(127);
    for (int code = 0; code < 127; ++code)
      all[code] = std::ldexp(code < 8 ? code : 8 + code % 8, std::max(code / 8, 1) - 10);
    return all;
  }();
  return values;
}

// Replaces `value` by the nearest multiple of `scale` that a code gives, and returns that code.
uint8_t round_to_code(float& value, float scale, const std::vector<float>& values, int sign_bit) {
  const float size = std::abs(value) / scale;
  auto nearest = std::lower_bound(values.begin() + 1, values.end() - 1, size);
  if (size - *(nearest - 1) < *nearest - size) --nearest;
  value = std::copysign(*nearest * scale, value);
  return static_cast<uint8_t>((nearest - values.begin()) | (std::signbit(value) ? sign_bit : 0));
}

float largest_size(std::span<const float> values) {
  float largest = 1e-20F;
  for (const float value : values) largest = std::max(largest, std::abs(value));
  return largest;
}

float power_of_two_above(float value) { return std::exp2(std::ceil(std::log2(value))); }

std::string mlx_name(std::string name) {
  constexpr std::string_view kNested = "model.language_model.";
  if (name.starts_with(kNested)) name.replace(0, kNested.size(), "model.");
  if (const size_t at = name.find("shard_"); at != std::string::npos) name.replace(at, 6, "shards.");
  return "language_model." + name;
}

class Packer : PackedToy {
 public:
  Packer(const std::string& toy, Packing packing) : packing_(packing) {
    TensorStore store = open_safetensors(toy_folder(toy));
    for (const std::string& name : store.names()) {
      const Tensor& tensor = store.take(name);
      if (tensor.type == ElementType::kBf16) {
        add(name, tensor.shape, store.take_floats(name, tensor.shape));
      } else {
        twin[name] = packed[name] = stored_tensor(tensor.type, tensor.shape, store.take_integers(name, tensor.shape));
      }
    }
  }

  [[nodiscard]] PackedToy result() const {
    PackedToy toy{packed, twin, exceptions, affine_bits};
    if (!is_mlx()) return toy;
    toy.packed.clear();
    for (const auto& [name, tensor] : packed) toy.packed[mlx_name(name)] = tensor;
    return toy;
  }

 private:
  [[nodiscard]] bool is_mlx() const {
    return packing_ == Packing::kMlx || packing_ == Packing::kMlxPlainNorms || packing_ == Packing::kMlxJoinable;
  }
  [[nodiscard]] bool is_int4() const { return packing_ >= Packing::kPackQuantized; }

  void add(const std::string& name, const Shape& shape, std::vector<float> values) {
    const auto has = [&](const char* part) { return name.find(part) != std::string::npos; };
    const std::string module = name.substr(0, name.rfind('.'));
    const bool has_fp8_table = packing_ == Packing::kBlockFp8 || packing_ == Packing::kPlainScales;
    if (is_mlx()) {
      add_as_mlx(name, shape, values);
    } else if (has("ngram_embedding") && has_fp8_table) {
      add_fp8_shard(module, shape, values);
    } else if (shape.size() == 2 && !has("mlp.gate.") && !has("ngram_embedding") && shape[1] % 32 == 0 &&
               (is_int4() || packing_ == Packing::kFp8)) {
      add_int4_or_fp8(module, shape[0], values);
    } else if (shape.size() == 2 && !has("mlp.gate.") && packing_ == Packing::kBlockFp8) {
      add_block_fp8(module, shape[0], shape[1], values);
    } else if (has("experts.gate_up_proj") || has("experts.down_proj")) {
      add_experts(module, shape, values,
                  has("gate_up") ? std::vector{"gate_proj", "up_proj"} : std::vector{"down_proj"});
    } else if (has("ngram_embedding") && packing_ != Packing::kMxfp4) {
      constexpr float kTableScale = 0x1p-9F;
      add_nvfp4(module, shape[0], values, kTableScale, Packing::kPlainScales);
      packed.erase(module + ".weight_scale_2");
      packed[module.substr(0, module.rfind('.')) + ".weight_scale_2"] =
          stored_tensor(ElementType::kF32, {1}, std::vector{kTableScale});
    } else if (has("ngram_embedding") || (shape.size() == 2 && has("_proj") && !has("ple.") && !has("mtp.") &&
                                          !(has("in_proj_a") && packing_ == Packing::kPlainScales))) {
      add_mxfp8(module, shape[0], values);  // in_proj_a may stay behind: a stacked matrix's parts differ in format
    } else {
      packed[name] = stored_tensor(ElementType::kF32, shape, values);
    }
    std::vector<Bf16> rounded(values.size());
    std::ranges::transform(values, rounded.begin(), to_bf16);
    twin[name] = stored_tensor(ElementType::kBf16, shape, rounded);
  }

  void add_experts(const std::string& prefix, const Shape& shape, std::span<float> values,
                   const std::vector<const char*>& parts) {
    const int64_t rows = shape[1] / std::ssize(parts);
    for (size_t index = 0; index < shape[0] * parts.size(); ++index) {
      const std::span<float> matrix = values.subspan(index * rows * shape[2], rows * shape[2]);
      const std::string module = fmt::format("{}.{}.{}", prefix, index / parts.size(), parts[index % parts.size()]);
      if (packing_ == Packing::kBlockFp8 || (packing_ == Packing::kPlainScales && prefix.starts_with("mtp."))) {
        add_block_fp8(module, rows, shape[2], matrix);
        continue;
      }
      if (packing_ == Packing::kMxfp4) {
        add_mxfp4(module, rows, matrix);
        continue;
      }
      if (is_int4() || packing_ == Packing::kFp8) {
        add_int4_or_fp8(module, rows, matrix);
        continue;
      }
      // Each matrix has a global scale of its own. A power of two keeps the twin exact.
      const float global_scale =
          std::ldexp(power_of_two_above(largest_size(matrix) / (6 * 448)), static_cast<int>(index % 3));
      add_nvfp4(module, rows, matrix, global_scale, packing_);
      packed[module + ".input_scale"] = stored_tensor(ElementType::kF32, {}, std::vector{7.0F});
    }
  }

  void add_as_mlx(const std::string& name, const Shape& shape, std::span<float> values) {
    const std::string module = name.substr(0, name.rfind('.'));
    const std::string stack = module.substr(0, module.rfind('.')) + ".switch_mlp.";
    std::vector<float> stored(values.begin(), values.end());
    if (name.ends_with("experts.gate_up_proj")) {
      const int64_t each = shape[1] / 2 * shape[2];
      for (const int part : {0, 1}) {
        std::vector<std::span<float>> matrices;
        matrices.reserve(shape[0]);
        for (int expert = 0; expert < shape[0]; ++expert)
          matrices.push_back(values.subspan((2 * expert + part) * each, each));
        add_affine(stack + (part == 0 ? "gate_proj" : "up_proj"), {shape[0], shape[1] / 2, shape[2]}, matrices);
      }
    } else if (name.ends_with("experts.down_proj")) {
      add_affine(stack + "down_proj", shape, {values});
    } else if (shape.size() == 2 && shape[1] % 32 == 0 && !module.ends_with("mlp.gate")) {
      add_affine(module, shape, {values});
    } else if (module.ends_with("conv1d")) {
      packed[name] = stored_tensor(ElementType::kF32, {shape[0], shape[2], 1}, stored);
    } else {
      const bool adds_one = name.find("norm") != std::string::npos && !module.ends_with("linear_attn.norm");
      for (float& value : stored) value += adds_one && packing_ != Packing::kMlxPlainNorms ? 1 : 0;
      packed[name] = stored_tensor(ElementType::kF32, shape, stored);
    }
  }

  // Each module has bits and a group of its own, but for the table's shards. Scales are powers of two and biases are
  // multiples of them, which keeps the twin exact.
  void add_affine(const std::string& module, Shape shape, const std::vector<std::span<float>>& pieces) {
    const size_t shared = packing_ == Packing::kMlxJoinable ? module.find("hyper_connection") : std::string::npos;
    const uint64_t choice = hash_bytes(module.substr(0, std::min(shared, module.find("shard_"))));
    const int bits = module.ends_with("shared_expert.up_proj") ? 2 : std::array{3, 4, 5, 6, 8}.at(choice % 5);
    const int64_t columns = shape.back();
    int group = 32 << (choice / 5 % 3);
    while (columns % group != 0) group /= 2;
    const auto top = static_cast<float>((1 << bits) - 1);
    std::vector<uint32_t> words;
    std::vector<Bf16> scales;
    std::vector<Bf16> biases;
    size_t written_bits = 0;
    for (const std::span<float> piece : pieces) {
      for (size_t first = 0; first < piece.size(); first += group) {
        const std::span<float> values = piece.subspan(first, group);
        const float sign = scales.size() % 3 == 0 ? -1 : 1;
        const float scale = sign * power_of_two_above(1.5F * largest_size(values) / top);
        const float zero_code = std::floor(top / 2);
        scales.push_back(to_bf16(scale));
        biases.push_back(to_bf16(-zero_code * scale));
        for (float& value : values) {
          const float code = std::clamp(std::round(value / scale) + zero_code, 0.0F, top);
          value = (code - zero_code) * scale;
          for (int bit = 0; bit < bits; ++bit, ++written_bits) {
            if (written_bits % 32 == 0) words.push_back(0);
            words.back() |= ((static_cast<uint32_t>(code) >> bit) & 1U) << (written_bits % 32);
          }
        }
      }
    }
    affine_bits.insert(bits);
    shape.back() = columns * bits / 32;
    packed[module + ".weight"] = stored_tensor(ElementType::kU32, shape, words);
    shape.back() = columns / group;
    packed[module + ".scales"] = stored_tensor(ElementType::kBf16, shape, scales);
    packed[module + ".biases"] = stored_tensor(ElementType::kBf16, shape, biases);
  }

  void add_fp8_shard(const std::string& module, const Shape& shape, std::span<float> values) {
    constexpr float kTableScale = 0x1p-6F;
    std::vector<uint8_t> codes;
    for (float& value : values) codes.push_back(round_to_code(value, kTableScale, e4m3_values(), 0x80));
    packed[module + ".weight"] = stored_tensor(ElementType::kE4m3, shape, codes);
    packed[module.substr(0, module.rfind('.')) + ".weight_scale"] =
        stored_tensor(ElementType::kBf16, {1}, std::vector{to_bf16(kTableScale)});
  }

  void add_mxfp8(const std::string& module, int64_t rows, std::span<float> values) {
    std::vector<uint8_t> codes;
    std::vector<uint8_t> scales;
    for (size_t first = 0; first < values.size(); first += 32) {
      const float scale = power_of_two_above(largest_size(values.subspan(first, 32)) / 448);
      scales.push_back(static_cast<uint8_t>(127 + std::ilogb(scale)));
      for (float& value : values.subspan(first, 32)) codes.push_back(round_to_code(value, scale, e4m3_values(), 0x80));
    }
    packed[module + ".weight"] = stored_tensor(ElementType::kE4m3, {rows, std::ssize(codes) / rows}, codes);
    packed[module + ".weight_scale"] = stored_tensor(ElementType::kU8, {rows, std::ssize(scales) / rows}, scales);
  }

  void add_mxfp4(const std::string& module, int64_t rows, std::span<float> values) {
    std::vector<uint8_t> codes(values.size() / 2);
    std::vector<uint8_t> scales;
    for (size_t first = 0; first < values.size(); first += 32) {
      const float scale = power_of_two_above(largest_size(values.subspan(first, 32)) / 6);
      scales.push_back(static_cast<uint8_t>(127 + std::ilogb(scale)));
      for (size_t i = first; i < first + 32; ++i) {
        codes[i / 2] |= round_to_code(values[i], scale, e2m1_values(), 8) << (i % 2 * 4);
      }
    }
    packed[module + ".weight_packed"] = stored_tensor(ElementType::kU8, {rows, std::ssize(codes) / rows}, codes);
    packed[module + ".weight_scale"] = stored_tensor(ElementType::kU8, {rows, std::ssize(scales) / rows}, scales);
  }

  // FP8's scales come in each of their four shapes.
  void add_int4_or_fp8(const std::string& module, int64_t rows, std::span<float> values) {
    if (is_int4()) return add_int4(packed, packing_, module, rows, values);
    const uint64_t choice = hash_bytes(module) % 4;
    std::vector<float> scales(choice < 2 ? 1 : rows);
    const size_t each = values.size() / scales.size();
    std::vector<uint8_t> codes;
    for (size_t index = 0; index < scales.size(); ++index) {
      const std::span<float> weights = values.subspan(index * each, each);
      scales[index] = power_of_two_above(largest_size(weights) / 448) * static_cast<float>(1 + (index + choice) % 7);
      for (float& value : weights) codes.push_back(round_to_code(value, scales[index], e4m3_values(), 0x80));
    }
    packed[module + ".weight"] = stored_tensor(ElementType::kE4m3, {rows, std::ssize(codes) / rows}, codes);
    const std::array<Shape, 4> shapes = {Shape{}, Shape{1}, Shape{rows}, Shape{rows, 1}};
    packed[module + ".weight_scale"] = stored_tensor(ElementType::kF32, shapes.at(choice), scales);
  }

  void add_block_fp8(const std::string& module, int64_t rows, int64_t columns, std::span<float> values) {
    const Shape blocks = {ceil_div<int64_t>(rows, 128), ceil_div<int64_t>(columns, 128)};
    std::vector<float> scales(blocks[0] * blocks[1], power_of_two_above(largest_size(values) / 448));
    // Three bits of a scale and four of a code are exact in bf16.
    for (size_t block = 0; block < scales.size(); ++block) scales[block] *= static_cast<float>(1 + block % 7);
    std::vector<uint8_t> codes(values.size());
    for (int64_t i = 0; i < rows * columns; ++i) {
      codes[i] =
          round_to_code(values[i], scales[i / columns / 128 * blocks[1] + i % columns / 128], e4m3_values(), 0x80);
    }
    packed[module + ".weight"] = stored_tensor(ElementType::kE4m3, {rows, columns}, codes);
    packed[module + ".weight_scale_inv"] = stored_tensor(ElementType::kF32, blocks, scales);
  }

  void add_nvfp4(const std::string& module, int64_t rows, std::span<float> values, float global_scale,
                 Packing packing) {
    std::vector<uint8_t> codes(values.size() / 2);
    std::vector<uint8_t> scales;
    for (size_t first = 0; first < values.size(); first += 16) {
      float scale = std::max(largest_size(values.subspan(first, 16)) / 6, global_scale);
      scales.push_back(round_to_code(scale, global_scale, e4m3_values(), 0));
      for (size_t i = first; i < first + 16; ++i)
        codes[i / 2] |= round_to_code(values[i], scale, e2m1_values(), 8) << (i % 2 * 4);
    }
    const bool divides = packing == Packing::kCompressedTensors;
    packed[module + (divides ? ".weight_packed" : ".weight")] =
        stored_tensor(ElementType::kU8, {rows, std::ssize(codes) / rows}, codes);
    packed[module + (divides ? ".weight_global_scale" : ".weight_scale_2")] =
        stored_tensor(ElementType::kF32, {}, std::vector{divides ? 1 / global_scale : global_scale});
    if (packing == Packing::kCompressedScales) return add_compressed_scales(module + ".weight_scale", rows, scales);
    packed[module + ".weight_scale"] = stored_tensor(ElementType::kE4m3, {rows, std::ssize(scales) / rows}, scales);
  }

  // Every other row has its base set too low, so that the scales which matter most are exceptions.
  void add_compressed_scales(const std::string& name, int64_t rows, const std::vector<uint8_t>& scales) {
    const int64_t groups = std::ssize(scales) / rows;
    const int64_t slab_bytes = 16 + 8 * groups;
    std::vector<uint8_t> fixed(rows / 16 * slab_bytes);
    std::vector<uint32_t> patches;
    for (int64_t row = 0; row < rows; ++row) {
      uint8_t* slab = &fixed[row / 16 * slab_bytes];
      const int base = slab[row % 16] =
          std::ranges::min(std::span(scales).subspan(row * groups, groups)) - row % 2 * 14;
      for (int64_t group = 0; group < groups; ++group) {
        const uint32_t scale = scales[row * groups + group];
        if (scale - base > 15) {
          patches.push_back(scale << 24 | static_cast<uint32_t>(row * groups + group));
        } else {
          slab[16 + row % 16 * groups / 2 + group / 2] |= (scale - base) << (group % 2 * 4);
        }
      }
    }
    exceptions += patches.size();
    packed[name + ".nvfp4_csf_fixed"] = stored_tensor(ElementType::kU8, {rows / 16, slab_bytes}, fixed);
    packed[name + ".nvfp4_csf_exceptions"] = stored_tensor(ElementType::kU32, {std::ssize(patches)}, patches);
  }

  Packing packing_;
};

}  // namespace

PackedToy pack_toy(const std::string& toy, Packing packing) { return Packer(toy, packing).result(); }

}  // namespace lockstep
