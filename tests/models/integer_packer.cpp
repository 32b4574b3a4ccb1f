#include "models/integer_packer.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace lockstep {
namespace {

using Nibbles = std::array<int, 8>;
constexpr Nibbles kRisingNibbles = {0, 1, 2, 3, 4, 5, 6, 7};
constexpr Nibbles kAwqNibbles = {0, 4, 1, 5, 2, 6, 3, 7};

template <typename T>
std::vector<T> transposed(const std::vector<T>& values, int64_t rows) {
  const int64_t columns = std::ssize(values) / rows;
  std::vector<T> turned(values.size());
  for (int64_t i = 0; i < rows * columns; ++i) turned[i % columns * rows + i / columns] = values[i];
  return turned;
}

// Eight neighbours of a row to a word.
std::vector<uint32_t> in_words(const std::vector<uint32_t>& numbers, int64_t rows, const Nibbles& nibbles) {
  const int64_t columns = std::ssize(numbers) / rows;
  const auto row_words = ceil_div<int64_t>(columns, 8);
  std::vector<uint32_t> words(rows * row_words);
  for (int64_t i = 0; i < rows * columns; ++i) {
    words[i / columns * row_words + i % columns / 8] |= numbers[i] << (4 * nibbles.at(i % columns % 8));
  }
  return words;
}

// Scales are powers of two, which keeps the twin exact.
struct RoundedToInt4 {
  RoundedToInt4(std::span<float> values, int group, bool is_symmetric, int stored_less) {
    for (size_t first = 0; first < values.size(); first += group) {
      const std::span<float> weights = values.subspan(first, group);
      const auto [least, most] = std::ranges::minmax(weights);
      const int exponent = std::max(std::ilogb(std::max(-least, most) / 5), -14);
      const float scale = std::ldexp(1.0F, exponent);
      const int zero_point = is_symmetric ? 8 : 6 + static_cast<int>(recipe_random(1, first) % 4);
      f16_scales.push_back(static_cast<uint16_t>((exponent + 15) << 10));
      zero_points.push_back(zero_point - stored_less);
      for (float& weight : weights) {
        const int code = std::clamp(static_cast<int>(std::lround(weight / scale)) + zero_point, 0, 15);
        codes.push_back(code);
        weight = static_cast<float>(code - zero_point) * scale;
      }
    }
  }

  std::vector<uint32_t> codes;
  std::vector<uint32_t> zero_points;
  std::vector<uint16_t> f16_scales;
};

}  // namespace

void add_int4(StoredTensors& tensors, Packing packing, const std::string& module, int64_t rows,
              std::span<float> values) {
  const int64_t columns = std::ssize(values) / rows;
  const uint64_t choice = hash_bytes(module);
  int group = 32 << (choice % 4);
  while (columns % group != 0) group /= 2;
  const int64_t groups = columns / group;
  const auto row_words = ceil_div<int64_t>(rows, 8);
  const bool is_symmetric = choice / 4 % 2 == 0;
  const RoundedToInt4 rounded(values, group, is_symmetric, packing == Packing::kGptq ? 1 : 0);
  const Nibbles& nibbles = packing == Packing::kAwq ? kAwqNibbles : kRisingNibbles;
  const std::vector<uint32_t> by_row = in_words(rounded.codes, rows, nibbles);
  const std::vector<uint32_t> zero_points = in_words(transposed(rounded.zero_points, rows), groups, nibbles);
  const auto add = [&](const char* part, ElementType type, const Shape& shape, const auto& stored) {
    tensors[module + part] = stored_tensor(type, shape, stored);
  };
  if (packing == Packing::kPackQuantized) {
    add(".weight_packed", ElementType::kI32, {rows, columns / 8}, by_row);
    add(".weight_scale", ElementType::kF16, {rows, groups}, rounded.f16_scales);
    add(".weight_shape", ElementType::kI64, {2}, std::vector{rows, columns});
    if (!is_symmetric)
      add(".weight_zero_point", ElementType::kI32, {row_words, groups}, transposed(zero_points, groups));
    return;
  }
  add(".scales", ElementType::kF16, {groups, rows}, transposed(rounded.f16_scales, rows));
  add(".qzeros", ElementType::kI32, {groups, row_words}, zero_points);
  if (packing == Packing::kAwq) {
    return add(".qweight", ElementType::kI32, {columns, row_words},
               in_words(transposed(rounded.codes, rows), columns, nibbles));
  }
  add(".qweight", ElementType::kI32, {columns / 8, rows}, transposed(by_row, rows));
  std::vector<int32_t> group_of(columns);
  for (int column = 0; column < columns; ++column) group_of[column] = column / group;
  if (packing == Packing::kGptq) add(".g_idx", ElementType::kI32, {columns}, group_of);
}

}  // namespace lockstep
