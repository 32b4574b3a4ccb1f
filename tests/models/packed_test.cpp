// A toy is packed as the quantized releases are, and written again as the BF16 values that its codes stand for. The
// codes' values are worked out here from the formats' definitions, not by the code under test.
#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "checkpoint/matrices.h"
#include "checkpoint/safetensors.h"
#include "models/scorer.h"
#include "models/toy_copy.h"

namespace lockstep {
namespace {

enum class Packing { kCompressedScales, kPlainScales, kCompressedTensors };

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

class Packer {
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

  StoredTensors packed;
  StoredTensors twin;
  size_t exceptions = 0;

 private:
  void add(const std::string& name, const Shape& shape, std::vector<float> values) {
    const auto has = [&](const char* part) { return name.find(part) != std::string::npos; };
    const std::string module = name.substr(0, name.rfind('.'));
    if (has("experts.gate_up_proj") || has("experts.down_proj")) {
      add_experts(module, shape, values,
                  has("gate_up") ? std::vector{"gate_proj", "up_proj"} : std::vector{"down_proj"});
    } else if (has("ngram_embedding")) {
      constexpr float kTableScale = 0x1p-9F;
      add_nvfp4(module, shape[0], values, kTableScale, Packing::kPlainScales);
      packed.erase(module + ".weight_scale_2");
      packed[module.substr(0, module.rfind('.')) + ".weight_scale_2"] =
          stored_tensor(ElementType::kF32, {1}, std::vector{kTableScale});
    } else if (shape.size() == 2 && has("_proj") && !has("ple.") && !has("mtp.") &&
               !(has("in_proj_a") && packing_ == Packing::kPlainScales)) {
      add_mxfp8(module, shape[0], values);  // in_proj_a may stay behind: a stacked matrix's parts differ in format
    } else if (has("mtp.") && has("self_attn") && has("_proj") && packing_ == Packing::kPlainScales) {
      add_block_fp8(module, shape[0], shape[1], values);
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
      // Each matrix has a global scale of its own. A power of two keeps the twin exact.
      const float global_scale =
          std::ldexp(power_of_two_above(largest_size(matrix) / (6 * 448)), static_cast<int>(index % 3));
      add_nvfp4(module, rows, matrix, global_scale, packing_);
      packed[module + ".input_scale"] = stored_tensor(ElementType::kF32, {}, std::vector{7.0F});
    }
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

  void add_block_fp8(const std::string& module, int64_t rows, int64_t columns, std::span<float> values) {
    const Shape blocks = {ceil_div<int64_t>(rows, 128), ceil_div<int64_t>(columns, 128)};
    std::vector<float> scales(blocks[0] * blocks[1], largest_size(values) / 448);
    for (size_t block = 0; block < scales.size(); ++block) scales[block] *= static_cast<float>(1 + block);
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

class Packed : public BackendTest {
 protected:
  // The order of a sum may follow the format, so the twins may differ as two correct bf16 runs do: by the golden's
  // limit.
  void expect_twins_agree(const std::string& toy, Packing packing) {
    const Packer packer(toy, packing);
    EXPECT_EQ(packer.exceptions > 0, packing == Packing::kCompressedScales);
    const nlohmann::json golden = read_json(toy_folder(toy) + "/golden.json")["scores"][0];
    const auto score = [&](const StoredTensors& tensors) {
      const ToyCopy copy(toy);
      copy.replace_tensors(tensors);
      return Scorer(copy.path(), *ops_).score(golden["ids"].get<std::vector<Token>>());
    };
    const Scores packed = score(packer.packed);
    const Scores twin = score(packer.twin);
    expect_within_limit("trunk", packed.trunk, twin.trunk, golden["limit"]);
    expect_within_limit("head", packed.head, twin.head, golden["draft_limit"]);
  }
};

TEST_F(Packed, AsFp4LocalScoresAsItsTwin) { expect_twins_agree("flash-next", Packing::kCompressedScales); }
TEST_F(Packed, WithPlainScalesScoresAsItsTwin) { expect_twins_agree("tiny-flash-next", Packing::kPlainScales); }
TEST_F(Packed, WithCompressedTensorsNamesScoresAsItsTwin) {
  expect_twins_agree("tiny-qwen3.5-moe", Packing::kCompressedTensors);
}

}  // namespace
}  // namespace lockstep
