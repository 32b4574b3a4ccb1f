#include "checkpoint/synthetic/synthetic_tensors.h"

#include <cmath>
#include <numeric>

#include "checkpoint/blocks/blocks.h"
#include "checkpoint/formats/matrices.h"

namespace lockstep {
namespace {

// MXFP8 codes have a random sign and one of 32 magnitudes in a row, far below the code for NaN.
constexpr uint8_t kLeastMxfp8Code = 0x40;
constexpr uint8_t kMxfp8CodeMask = 0x9F;
constexpr int kMxfp8Magnitudes = 32;
// NVFP4 scales are one of 16 in a row, which compressed scales hold without exceptions.
constexpr uint8_t kLeastNvfp4Scale = 0x68;
constexpr uint8_t kNvfp4ScaleMask = 0x0F;

double root_mean_square(float (*decode)(uint8_t), int first_code, int codes) {
  double sum = 0;
  for (int code = first_code; code < first_code + codes; ++code) sum += std::pow(decode(static_cast<uint8_t>(code)), 2);
  return std::sqrt(sum / codes);
}

Recipe byte_recipe(const std::string& name, int base, uint8_t mask) {
  return {.seed = hash_bytes(name), .byte_base = static_cast<uint8_t>(base), .byte_mask = mask};
}

Recipe block_recipe(const std::string& seed, const BlockFacts& facts, double scale, double offset) {
  return {.kind = Recipe::Kind::kBlocks,
          .seed = hash_bytes(seed),
          .period = static_cast<uint64_t>(facts.size_bytes),
          .head = to_f16(static_cast<float>(scale)) | uint32_t{to_f16(static_cast<float>(offset))} << 16,
          .head_bytes = static_cast<uint8_t>(2 * facts.form.planes())};
}

struct UnitBlocks {
  double offset = 0;  // that makes the weights' mean 0 when the scale is 1
  double deviation = 0;
};

UnitBlocks measure_blocks(BlockType type) {
  constexpr size_t kValues = 1 << 16;
  const auto sample = [&](double scale, double offset) {
    std::vector<std::byte> bytes(block_bytes(type, kValues));
    read_bytes({nullptr, block_recipe("sample", facts_of(type), scale, offset), bytes.size()}, 0, bytes);
    std::vector<float> values(kValues);
    decode_blocks(type, bytes.data(), values);
    return values;
  };
  const auto sum = [](const std::vector<float>& values) { return std::accumulate(values.begin(), values.end(), 0.0); };
  const double offset = facts_of(type).form.has_offsets ? -sum(sample(1, 0)) / sum(sample(0, 1)) : 0;
  const std::vector<float> values = sample(1, offset);
  return {offset, std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / kValues)};
}

}  // namespace

Recipe normal_recipe(const std::string& seed_name, ElementType type, double deviation, double mean) {
  return {.kind = type == ElementType::kF32 ? Recipe::Kind::kNormalF32 : Recipe::Kind::kNormalBf16,
          .seed = hash_bytes(seed_name),
          .mean = static_cast<float>(mean),
          .deviation = static_cast<float>(deviation)};
}

void RecipeWriter::add(const std::string& name, ElementType type, Shape shape, const Recipe& recipe) {
  size_t size_bytes = element_bytes(type);
  for (const int64_t size : shape) size_bytes *= static_cast<size_t>(size);
  store_.add(name, {type, std::move(shape), {nullptr, recipe, size_bytes}});
}

void RecipeWriter::normal(const std::string& name, ElementType type, Shape shape, double deviation, double mean) {
  add(name, type, std::move(shape), normal_recipe(name, type, deviation, mean));
}

void RecipeWriter::integers(const std::string& name, const std::vector<int64_t>& values) {
  store_.add_copy(name, ElementType::kI64, {std::ssize(values)}, std::as_bytes(std::span(values)));
}

void RecipeWriter::mxfp8(const std::string& module, int rows, int columns, double deviation) {
  constexpr int kUnitScale = 127;
  constexpr int kStepsInOctave = 8;
  // A scale is one of two neighbours. Moving every code up by one multiplies the deviation by about 2^(1/8).
  const double unit = root_mean_square(e4m3_to_float, kLeastMxfp8Code, kMxfp8Magnitudes) *
                      root_mean_square(e8m0_to_float, kUnitScale, 2);
  const auto steps = static_cast<int>(std::lround(kStepsInOctave * (kUnitScale + std::log2(deviation / unit))));
  const std::string name = module + ".weight";
  add(name, ElementType::kE4m3, {rows, columns},
      byte_recipe(name, kLeastMxfp8Code + steps % kStepsInOctave, kMxfp8CodeMask));
  add(name + "_scale", ElementType::kU8, {rows, columns / kMxfp8Group}, byte_recipe(module, steps / kStepsInOctave, 1));
}

void RecipeWriter::nvfp4(const std::string& module, int rows, int columns, bool compressed_scales) {
  const std::string name = module + ".weight";
  const int groups = columns / kNvfp4Group;
  add(name, ElementType::kU8, {rows, columns / 2}, byte_recipe(name, 0, UINT8_MAX));
  if (!compressed_scales) {
    add(name + "_scale", ElementType::kE4m3, {rows, groups}, byte_recipe(module, kLeastNvfp4Scale, kNvfp4ScaleMask));
    return;
  }
  const int slab_bytes = kCompressedSlabRows * (1 + groups / 2);
  Recipe slabs = byte_recipe(module, kLeastNvfp4Scale, UINT8_MAX);
  slabs.kind = Recipe::Kind::kCsfScales;
  slabs.period = slab_bytes;
  add(name + "_scale.nvfp4_csf_fixed", ElementType::kU8, {rows / kCompressedSlabRows, slab_bytes}, slabs);
  store_.add(name + "_scale.nvfp4_csf_exceptions", {ElementType::kU32, {0}, {}});
}

void RecipeWriter::nvfp4_global_scale(const std::string& module, double deviation) {
  static const double unit =
      root_mean_square(e2m1_to_float, 0, 16) * root_mean_square(e4m3_to_float, kLeastNvfp4Scale, kNvfp4ScaleMask + 1);
  normal(module + ".weight_scale_2", ElementType::kF32, {}, 0, deviation / unit);
}

void RecipeWriter::block_fp8(const std::string& module, int rows, int columns, double deviation) {
  static const double unit = root_mean_square(e4m3_to_float, kLeastMxfp8Code, kMxfp8Magnitudes);
  const std::string name = module + ".weight";
  add(name, ElementType::kE4m3, {rows, columns}, byte_recipe(name, kLeastMxfp8Code, kMxfp8CodeMask));
  normal(name + "_scale_inv", ElementType::kF32, {ceil_div(rows, kFp8Block), ceil_div(columns, kFp8Block)}, 0,
         deviation / unit);
}

void RecipeWriter::affine4(const std::string& module, const std::string& seed, int rows, int columns,
                           double deviation) {
  constexpr int kGroup = 32;
  constexpr double kMeanCode = 7.5;
  constexpr double kCodeDeviation = 4.61;
  const double scale = deviation / kCodeDeviation;
  add(module + ".weight", ElementType::kU32, {rows, columns / 8}, byte_recipe(seed, 0, UINT8_MAX));
  normal(module + ".scales", ElementType::kBf16, {rows, columns / kGroup}, 0, scale);
  normal(module + ".biases", ElementType::kBf16, {rows, columns / kGroup}, 0, -kMeanCode * scale);
}

void RecipeWriter::blocks(const std::string& module, const std::string& seed, std::string_view type, int rows,
                          int columns, double deviation) {
  const BlockType block = find_block_type(type);
  if (!unit_blocks_.contains(block)) {
    const UnitBlocks unit = measure_blocks(block);
    unit_blocks_[block] = {1 / unit.deviation, unit.offset / unit.deviation};
  }
  const auto [scale, offset] = unit_blocks_.at(block);
  const ByteSource bytes{nullptr, block_recipe(seed, facts_of(block), deviation * scale, deviation * offset),
                         block_bytes(block, static_cast<size_t>(rows) * columns)};
  store_.add(module + ".weight", {ElementType::kBlocks, {rows, columns}, bytes, block});
}

// The codebook's deviation is 1.
void RecipeWriter::trellis(const std::string& module, int bits, int rows, int columns, double deviation) {
  const auto repeated = [](uint32_t value, uint8_t size_bytes) {
    return Recipe{.kind = Recipe::Kind::kBlocks, .period = size_bytes, .head = value, .head_bytes = size_bytes};
  };
  add(module + ".trellis", ElementType::kI16, {columns / 16, rows / 16, int64_t{16} * bits},
      byte_recipe(module, 0, UINT8_MAX));
  add(module + ".suh", ElementType::kF16, {columns}, repeated(to_f16(1), 2));
  add(module + ".svh", ElementType::kF16, {rows}, repeated(to_f16(static_cast<float>(deviation)), 2));
  add(module + ".mul1", ElementType::kI32, {}, repeated(kCodebookMultipliers[static_cast<int>(Codebook::kMul1)], 4));
}

}  // namespace lockstep
