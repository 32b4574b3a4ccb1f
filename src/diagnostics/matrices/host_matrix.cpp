#include "diagnostics/matrices/host_matrix.h"

#include <algorithm>
#include <cstring>

#include "checkpoint/blocks/blocks.h"
#include "diagnostics/matrices/random_blocks.h"
#include "diagnostics/matrices/random_trellis.h"
#include "diagnostics/matrices/zero_points.h"

namespace lockstep::contract {
namespace {

constexpr int64_t kMostHeldWeights = 1 << 19;
constexpr int kMirroredColumns = 32;

struct StoredFacts {
  WeightFormat format;
  int bits = 0;
  int group = 0;  // 0 in affine weights: the whole row
  ScaleType scale_type = ScaleType::kBf16;
  AffinePacking packing = AffinePacking::kMlx;
};

// In the order of Stored.
constexpr StoredFacts kStoredFacts[] = {
    {WeightFormat::kBf16},
    {WeightFormat::kF16},
    {WeightFormat::kF32},
    {WeightFormat::kNvfp4},
    {WeightFormat::kNvfp4},
    {WeightFormat::kMxfp8},
    {WeightFormat::kBlockFp8},
    {WeightFormat::kBlockFp8, 0, 0, ScaleType::kF32},
    {WeightFormat::kAffine, 2, 64, ScaleType::kF16},
    {WeightFormat::kAffine, 3, 32},
    {WeightFormat::kAffine, 4, 32},
    {WeightFormat::kAffine, 4, 64, ScaleType::kF16},
    {WeightFormat::kAffine, 4, 128},
    {WeightFormat::kAffine, 5, 128, ScaleType::kF32},
    {WeightFormat::kAffine, 6, 32},
    {WeightFormat::kAffine, 8, 64},
    {WeightFormat::kAffine, 8, 32, ScaleType::kF32},
    {WeightFormat::kFp8},
    {WeightFormat::kFp8},
    {WeightFormat::kMxfp4},
    {WeightFormat::kMxfp4},
    {WeightFormat::kMxfp4},
    {WeightFormat::kAffine, 4, 32, ScaleType::kBf16, AffinePacking::kCompressedTensors},
    {WeightFormat::kAffine, 4, 64, ScaleType::kBf16, AffinePacking::kCompressedTensors},
    {WeightFormat::kAffine, 3, 0, ScaleType::kF32, AffinePacking::kCompressedTensors},
    {WeightFormat::kAffine, 4, 128, ScaleType::kF16, AffinePacking::kGptq},
    {WeightFormat::kAffine, 8, 256, ScaleType::kBf16, AffinePacking::kGptq},
    {WeightFormat::kAffine, 3, 32, ScaleType::kF16, AffinePacking::kGptqV2},
    {WeightFormat::kAffine, 4, 32, ScaleType::kF16, AffinePacking::kAwq}};

std::vector<uint8_t> bytes_of(const ByteSource& source, size_t first, size_t count) {
  std::vector<uint8_t> bytes(count + 16);
  if (source.recipe) {
    for (size_t at = 0; at < count + first % 8; at += 8) {
      const uint64_t word = recipe_word(*source.recipe, (first + at) / 8);
      memcpy(&bytes[at], &word, sizeof word);
    }
    bytes.erase(bytes.begin(), bytes.begin() + static_cast<int>(first % 8));
  } else if (count > 0) {
    memcpy(bytes.data(), source.mapped + first, count);
  }
  bytes.resize(count);
  return bytes;
}

std::vector<uint8_t> at_odd_address(std::vector<uint8_t> bytes) {
  bytes.insert(bytes.begin(), 0);
  return bytes;
}

ByteSource held_source(const std::vector<uint8_t>& bytes) {
  return {reinterpret_cast<const std::byte*>(bytes.data()) + 1, {}, bytes.size() - 1};
}

ByteSource random_bytes(Dice& dice, size_t size_bytes, int base, int mask) {
  const Recipe recipe{
      .seed = dice.next(), .byte_base = static_cast<uint8_t>(base), .byte_mask = static_cast<uint8_t>(mask)};
  return {nullptr, recipe, size_bytes};
}

// `count` numbers about `mean`. F16 ones are bytes with the right sign and exponent, and ignore `deviation`.
ByteSource random_scales(uint64_t seed, ScaleType type, size_t count, float mean, float deviation) {
  Recipe recipe{.kind = type == ScaleType::kF32 ? Recipe::Kind::kNormalF32 : Recipe::Kind::kNormalBf16,
                .seed = seed,
                .mean = mean,
                .deviation = deviation};
  if (type == ScaleType::kF16) {
    const int exponent = std::max(0, 15 + std::ilogb(mean));
    recipe = {.seed = seed, .byte_base = static_cast<uint8_t>((mean < 0 ? 0x80 : 0) + 4 * exponent), .byte_mask = 3};
  }
  return {nullptr, recipe, count * scale_type_bytes(type)};
}

unsigned unsigned_code(const std::vector<uint8_t>& stream, int bits, size_t index) {
  unsigned code = 0;
  for (int bit = 0; bit < bits; ++bit) {
    const size_t at = index * bits + bit;
    code |= ((stream[at / 8] >> (at % 8)) & 1U) << bit;
  }
  return code;
}

// A sign, then an exponent, then a mantissa.
float small_float(unsigned code, int exponent_bits, int mantissa_bits) {
  const int exponent = static_cast<int>(code >> mantissa_bits) & ((1 << exponent_bits) - 1);
  const int mantissa = static_cast<int>(code & ((1U << mantissa_bits) - 1)) + (exponent > 0 ? 1 << mantissa_bits : 0);
  const int twos = std::max(exponent, 1) - ((1 << (exponent_bits - 1)) - 1) - mantissa_bits;
  const float size = static_cast<float>(mantissa) * float_from_bits((twos + 127) << 23);
  return ((code >> (exponent_bits + mantissa_bits)) & 1) != 0 ? -size : size;
}

template <typename T>
T element_of(const std::vector<uint8_t>& bytes, size_t index) {
  T value;
  memcpy(&value, &bytes[index * sizeof value], sizeof value);
  return value;
}

void repeat_start_at_end(uint8_t* row, size_t row_bytes, int columns) {
  const size_t count = row_bytes * kMirroredColumns / columns;
  std::copy_n(row, count, row + row_bytes - count);
}

}  // namespace

Stored blocks_of(std::string_view type) {
  return static_cast<Stored>(static_cast<int>(Stored::kBlocks) + static_cast<int>(find_block_type(type)));
}

Stored trellis_of(double bits, Codebook codebook) {
  return static_cast<Stored>(static_cast<int>(Stored::kTrellis) + 32 * static_cast<int>(codebook) +
                             static_cast<int>(2 * bits));
}

HostMatrix::HostMatrix(Dice& dice, Stored stored, int rows, int columns, Options options)
    : stored_(stored), shape_{.name = "a matrix of the contract", .rows = rows, .columns = columns} {
  if (is_trellis()) {
    const int form = static_cast<int>(stored) - static_cast<int>(Stored::kTrellis);
    shape_.trellis = {static_cast<uint8_t>(form % 32), static_cast<Codebook>(form / 32)};
    choose_trellis_recipes(dice, shape_, options.gain / std::sqrt(static_cast<float>(columns)));
    hold_bytes(dice);
    trellis_weights_ = decode_trellis(source());
    return;
  }
  if (stored > Stored::kBlocks) {
    shape_.block = static_cast<BlockType>(static_cast<int>(stored) - static_cast<int>(Stored::kBlocks));
    shape_.row_order = options.row_order;
    codes_ = at_odd_address(random_blocks(dice, shape_, options.gain / std::sqrt(static_cast<float>(columns))));
    scales_ = biases_ = {0};
    return;
  }
  const StoredFacts& facts = kStoredFacts[static_cast<int>(stored)];
  shape_.format = facts.format;
  shape_.scale_type = facts.scale_type;
  shape_.bits = facts.bits;
  shape_.group = facts.bits > 0 && facts.group == 0 ? columns : facts.group;
  shape_.packing = facts.packing;
  shape_.compressed_scales = stored == Stored::kCompressedNvfp4;
  choose_recipes(dice, options);
  if (has_zero_points() || (!options.recipe && int64_t{rows} * columns <= kMostHeldWeights)) hold_bytes(dice);
}

void HostMatrix::choose_recipes(Dice& dice, Options options) {
  const size_t weights = static_cast<size_t>(shape_.rows) * shape_.columns;
  const float deviation = options.gain / std::sqrt(static_cast<float>(shape_.columns));
  const auto normal = [&](Recipe::Kind kind, size_t size_bytes) {
    return ByteSource{nullptr, Recipe{.kind = kind, .seed = dice.next(), .deviation = deviation}, size_bytes};
  };
  switch (shape_.format) {
    case WeightFormat::kBf16:
      shape_.codes =
          options.coarse ? random_bytes(dice, 2 * weights, 0x3F, 0x80) : normal(Recipe::Kind::kNormalBf16, 2 * weights);
      break;
    case WeightFormat::kF16:  // sizes up to 0.5, subnormals among them
      shape_.codes = random_bytes(dice, 2 * weights, 0, 0xB7);
      break;
    case WeightFormat::kF32:
      shape_.codes = normal(Recipe::Kind::kNormalF32, 4 * weights);
      break;
    case WeightFormat::kMxfp8: {
      // Either mask rules out the NaN code and leaves every exponent; the codes' deviation is then about 100.
      const int code_mask = dice.below(2) == 0 ? 0xFE : 0xFD;
      const int scale = 126 + static_cast<int>(std::lround(std::log2(deviation / 100)));
      shape_.codes =
          options.coarse ? random_bytes(dice, weights, 0x30, 0x8F) : random_bytes(dice, weights, 0, code_mask);
      shape_.scales = random_bytes(dice, weights / 32, options.coarse ? 127 : scale, 1);
      break;
    }
    case WeightFormat::kNvfp4: {
      // Scales from 0 to 1.875, subnormals among them, or to 448. With the codes they have a deviation of 1.7 or 290.
      const bool wide = !shape_.compressed_scales && dice.below(2) == 0;
      shape_.codes = random_bytes(dice, weights / 2, 0, 0xFF);
      shape_.scales = random_bytes(dice, weights / 16, 0, wide ? 0x7E : 0x3F);
      shape_.global_scale = deviation / (wide ? 290 : 1.7F) * (0.8F + static_cast<float>(dice.below(40)) / 100);
      if (shape_.compressed_scales) {
        const size_t slab_bytes = 16 + shape_.columns / 2;
        shape_.scales = random_bytes(dice, shape_.rows / 16 * slab_bytes, 0x28, 0xFF);
        shape_.scales.recipe->kind = Recipe::Kind::kCsfScales;
        shape_.scales.recipe->period = slab_bytes;
      } else if (options.coarse) {
        shape_.scales = random_bytes(dice, weights / 16, 0x38, 4);
        shape_.global_scale = 0.5F;
      }
      break;
    }
    case WeightFormat::kMxfp4:
      choose_mxfp4_recipes(dice, deviation, options.coarse);
      break;
    case WeightFormat::kBlocks:
    case WeightFormat::kTrellis:
      break;
    case WeightFormat::kFp8:
    case WeightFormat::kBlockFp8:
    case WeightFormat::kAffine:
      choose_group_recipes(dice, deviation);
      break;
  }
}

// The codes' deviation is about 3.
void HostMatrix::choose_mxfp4_recipes(Dice& dice, float deviation, bool coarse) {
  const size_t weights = static_cast<size_t>(shape_.rows) * shape_.columns;
  const int usual = coarse ? 126 : 125 + static_cast<int>(std::lround(std::log2(deviation / 3)));
  shape_.codes = random_bytes(dice, weights / 2, 0, 0xFF);
  shape_.scales = random_bytes(dice, weights / 32, stored_ == Stored::kMxfp4Faint ? 106 : usual, coarse ? 1 : 3);
}

int HostMatrix::group_columns() const {
  if (shape_.format == WeightFormat::kFp8) return shape_.columns;
  return shape_.format == WeightFormat::kBlockFp8 ? kFp8Block : shape_.group;
}

void HostMatrix::choose_group_recipes(Dice& dice, float deviation) {
  const size_t weights = static_cast<size_t>(shape_.rows) * shape_.columns;
  const size_t groups = ceil_div(shape_.columns, group_columns());
  if (shape_.format != WeightFormat::kAffine) {
    const int rows = stored_ == Stored::kFp8ByRow ? outputs() : ceil_div(outputs(), kFp8Block);
    shape_.codes = random_bytes(dice, weights, 0, dice.below(2) == 0 ? 0xFE : 0xFD);  // as for MXFP8
    if (stored_ == Stored::kFp8) {
      shape_.global_scale = deviation / static_cast<float>(80 + dice.below(40));
    } else {
      shape_.scales = random_scales(dice.next(), shape_.scale_type, groups * rows, deviation / 100, deviation / 400);
    }
    return;
  }
  // As in real files, scales have either sign and a bias nearly cancels the middle code. The shared seed sees to that.
  const auto levels = static_cast<float>(1 << shape_.bits);
  const float step = 2.4F * deviation / levels;
  const uint64_t seed = dice.next();
  shape_.codes = random_bytes(dice, packed_code_bytes(shape_), 0, 0xFF);
  shape_.scales = random_scales(seed, shape_.scale_type, groups * outputs(), step, step);
  if (has_zero_points()) {
    if (stored_ != Stored::kInt4Symmetric) shape_.biases = random_bytes(dice, zero_point_bytes(shape_), 0, 0xFF);
    return;
  }
  shape_.biases =
      random_scales(seed, shape_.scale_type, groups * outputs(), -0.5F * levels * step, -0.4F * levels * step);
}

// The last group of each row takes the first one's scale and bias.
void HostMatrix::mirror_groups() {
  const size_t each = scale_type_bytes(shape_.scale_type);
  const size_t row_bytes = each * ceil_div(shape_.columns, group_columns());
  for (std::vector<uint8_t>* held : {&scales_, &biases_}) {
    for (size_t at = 1; row_bytes > each && at < held->size(); at += row_bytes) {
      std::copy_n(&(*held)[at], each, &(*held)[at + row_bytes - each]);
    }
  }
}

// One row's scales or biases.
std::vector<float> HostMatrix::group_values(const ByteSource& stored, int index) const {
  std::vector<float> values(ceil_div(shape_.columns, group_columns()));
  if (stored.size_bytes == 0) return values;
  const size_t each = scale_type_bytes(shape_.scale_type);
  const size_t stored_row = shape_.format == WeightFormat::kBlockFp8 ? index / kFp8Block : index;
  const bool by_group = has_zero_points() && shape_.packing != AffinePacking::kCompressedTensors;
  std::vector<uint8_t> bytes = bytes_of(stored, stored_row * values.size() * each, values.size() * each);
  for (size_t at = 0; at < values.size(); ++at) {
    if (by_group) std::memcpy(&bytes[at * each], stored.mapped + (at * outputs() + index) * each, each);
    if (shape_.scale_type == ScaleType::kF32) values[at] = element_of<float>(bytes, at);
    if (shape_.scale_type == ScaleType::kF16) values[at] = small_float(element_of<uint16_t>(bytes, at), 5, 10);
    if (shape_.scale_type == ScaleType::kBf16) values[at] = to_float(element_of<Bf16>(bytes, at));
  }
  return values;
}

std::vector<float> HostMatrix::row_biases(int index) const {
  if (!has_zero_points()) return group_values(source().biases, index);
  std::vector<float> biases = group_values(source().scales, index);
  const std::vector<float> zero_points = unpack_zero_points(shape_, std::span(biases_).subspan(1), index);
  for (size_t at = 0; at < biases.size(); ++at) biases[at] *= -zero_points[at];
  return biases;
}

void HostMatrix::hold_bytes(Dice& dice) {
  codes_ = at_odd_address(bytes_of(shape_.codes, 0, shape_.codes.size_bytes));
  scales_ = at_odd_address(bytes_of(shape_.scales, 0, shape_.scales.size_bytes));
  biases_ = at_odd_address(bytes_of(shape_.biases, 0, shape_.biases.size_bytes));
  if (is_trellis()) return;
  if (has_groups() && cancels()) mirror_groups();
  const int columns = shape_.columns;
  const size_t row_bytes = shape_.codes.size_bytes / outputs();
  size_t scale_bytes = shape_.compressed_scales ? columns / 32 : shape_.scales.size_bytes / outputs();
  if (has_groups()) scale_bytes = 0;
  if (shape_.format == WeightFormat::kMxfp4 && columns > 64) {  // a group of zeros, as quantizers write it
    std::fill_n(&codes_[1 + 16], 16, 0);
    scales_[1 + 1] = 0;
  }
  for (int index = 0; index < outputs(); ++index) {
    uint8_t* scales = scales_.data() + 1 + index * scale_bytes;
    if (shape_.compressed_scales) {
      uint8_t* slab = scales_.data() + 1 + index / 16 * (16 + 16 * scale_bytes);
      slab[index % 16] = 0x24 + dice.below(9);
      scales = slab + 16 + index % 16 * scale_bytes;
      if (index % 3 == 0 || index + 1 == outputs()) {
        const int column = columns > 64 ? 2 + dice.below(columns / 16 - 4) : dice.below(columns / 16);
        exceptions_.push_back((dice.below(0x40) << 24) | (index * (columns / 16) + column));
      }
    }
    if (stored_ == Stored::kMxfp4Uneven) scales[1] = dice.below(80);
    if (!cancels()) continue;
    repeat_start_at_end(&codes_[1 + index * row_bytes], row_bytes, columns);
    repeat_start_at_end(scales, scale_bytes, columns);
  }
}

MatrixSource HostMatrix::source() const {
  MatrixSource source = shape_;
  if (codes_.empty()) return source;
  source.codes = held_source(codes_);
  source.scales = held_source(scales_);
  source.biases = held_source(biases_);
  source.scale_exceptions = {reinterpret_cast<const std::byte*>(exceptions_.data()), {}, 4 * exceptions_.size()};
  return source;
}

HostMatrix HostMatrix::plain_twin() const {
  HostMatrix twin = *this;
  if (stored_ > Stored::kBlocks) return twin;
  twin.biases_ = at_odd_address(bytes_of(source().biases, 0, shape_.biases.size_bytes));
  if (has_groups()) {
    twin.codes_ = at_odd_address(bytes_of(source().codes, 0, shape_.codes.size_bytes));
    twin.scales_ = at_odd_address(bytes_of(source().scales, 0, shape_.scales.size_bytes));
    return twin;
  }
  const bool scaled = shape_.scales.size_bytes > 0;
  twin.shape_.compressed_scales = false;
  twin.exceptions_.clear();
  twin.scales_ = twin.codes_ = {0};
  if (scaled) {
    twin.codes_ = at_odd_address(bytes_of(source().codes, 0, shape_.codes.size_bytes));
  } else {
    twin.shape_.format = WeightFormat::kBf16;
  }
  for (int index = 0; index < outputs(); ++index) {
    std::ranges::copy(row_scales(index), std::back_inserter(twin.scales_));
    if (scaled) continue;
    for (const float weight : row(index)) {
      twin.codes_.push_back(bits_of(weight) >> 16);
      twin.codes_.push_back(bits_of(weight) >> 24);
    }
  }
  return twin;
}

void HostMatrix::copy_bf16_row(int to, int from, uint8_t flipped_bits) {
  const size_t row_bytes = sizeof(Bf16) * shape_.columns;
  std::copy_n(&codes_.at(1 + from * row_bytes), row_bytes, &codes_.at(1 + to * row_bytes));
  codes_[1 + to * row_bytes] ^= flipped_bits;
}

std::vector<uint8_t> HostMatrix::row_scales(int index) const {
  const ByteSource stored = codes_.empty() ? shape_.scales : held_source(scales_);
  if (!shape_.compressed_scales) {
    const size_t count = stored.size_bytes / outputs();
    return bytes_of(stored, index * count, count);
  }
  const size_t count = shape_.columns / 16;
  const size_t slab = index / 16 * (16 + 8 * count);
  const uint8_t base = bytes_of(stored, slab + index % 16, 1)[0];
  std::vector<uint8_t> scales;
  for (const uint8_t pair : bytes_of(stored, slab + 16 + index % 16 * count / 2, count / 2)) {
    scales.push_back(base + (pair & 15));
    scales.push_back(base + (pair >> 4));
  }
  for (const uint32_t exception : exceptions_) {
    const size_t at = (exception & 0xFFFFFF) - index * count;
    if (at < count) scales[at] = exception >> 24;
  }
  return scales;
}

std::vector<float> HostMatrix::row(int index) const {
  if (is_trellis()) {
    const auto first = trellis_weights_.begin() + ptrdiff_t{index} * shape_.columns;
    return {first, first + shape_.columns};
  }
  const ByteSource stored = codes_.empty() ? shape_.codes : held_source(codes_);
  const size_t row_bytes = stored.size_bytes / outputs();
  const std::vector<uint8_t> codes = bytes_of(stored, shape_.row_order.stored(index) * row_bytes, row_bytes);
  std::vector<float> weights(shape_.columns);
  if (has_blocks()) {
    decode_blocks(shape_.block, reinterpret_cast<const std::byte*>(codes.data()), weights);
    return weights;
  }
  const auto decode = [&](const auto& weight_at) {
    for (size_t at = 0; at < weights.size(); ++at) weights[at] = weight_at(at);
    return std::move(weights);
  };
  if (stored_ == Stored::kFp8) return decode([&](size_t at) { return small_float(codes[at], 4, 3); });
  if (has_groups()) {
    const std::vector<float> steps = group_values(source().scales, index);
    const std::vector<float> biases = row_biases(index);
    const size_t group = group_columns();
    if (has_zero_points()) {
      const std::vector<float> numbers = unpack_codes(shape_, std::span(codes_).subspan(1), index);
      return decode([&](size_t at) { return std::fma(steps[at / group], numbers[at], biases[at / group]); });
    }
    return decode([&](size_t at) {
      const float code =
          shape_.bits > 0 ? static_cast<float>(unsigned_code(codes, shape_.bits, at)) : small_float(codes[at], 4, 3);
      return std::fma(steps[at / group], code, biases[at / group]);
    });
  }
  const std::vector<uint8_t> scales = row_scales(index);
  switch (shape_.format) {
    case WeightFormat::kF16:
      return decode([&](size_t at) { return round_to_bf16(small_float(element_of<uint16_t>(codes, at), 5, 10)); });
    case WeightFormat::kF32:
      return decode([&](size_t at) { return round_to_bf16(element_of<float>(codes, at)); });
    case WeightFormat::kNvfp4:
      return decode([&](size_t at) {
        return small_float(codes[at / 2] >> (at % 2 * 4), 2, 1) * small_float(scales[at / 16], 4, 3);
      });
    case WeightFormat::kMxfp4:
      return decode([&](size_t at) {
        return small_float(codes[at / 2] >> (at % 2 * 4), 2, 1) * float_from_bits(scales[at / 32] << 23);
      });
    case WeightFormat::kMxfp8:
      return decode([&](size_t at) { return small_float(codes[at], 4, 3) * float_from_bits(scales[at / 32] << 23); });
    default:
      return decode([&](size_t at) { return to_float(element_of<Bf16>(codes, at)); });
  }
}

MatrixPtr load_parts(Backend& backend, std::span<const HostMatrix> parts, MatrixLayout layout) {
  std::vector<MatrixSource> sources;
  for (const HostMatrix& part : parts) sources.push_back(part.source());
  return backend.weights.load(sources, layout);
}

MatrixPtr load_part(Backend& backend, const HostMatrix& part, MatrixLayout layout) {
  return load_parts(backend, {&part, 1}, layout);
}

void add_cancelling_terms(std::span<Bf16> row) {
  row[3] = to_bf16(2048);
  row[row.size() - kMirroredColumns + 3] = to_bf16(-2048);
}

}  // namespace lockstep::contract
