#include "diagnostics/matrices/zero_points.h"

#include <array>

namespace lockstep::contract {
namespace {

size_t words_for_rows(const MatrixSource& shape) { return ceil_div(shape.rows * shape.bits, 32); }

// Number `index` of a stream whose word w is word `first + w * step` of the tensor.
float stream_number(std::span<const uint8_t> tensor, size_t first, size_t step, int bits, size_t index) {
  unsigned number = 0;
  for (int bit = 0; bit < bits; ++bit) {
    const size_t at = index * bits + bit;
    number |= ((tensor[4 * (first + at / 32 * step) + at % 32 / 8] >> (at % 8)) & 1U) << bit;
  }
  return static_cast<float>(number);
}

size_t place_of_row(const MatrixSource& shape, int row) {
  constexpr std::array<int, 8> kAwqNibbles = {0, 4, 1, 5, 2, 6, 3, 7};
  return shape.packing == AffinePacking::kAwq ? row - row % 8 + kAwqNibbles.at(row % 8) : row;
}

}  // namespace

size_t packed_code_bytes(const MatrixSource& shape) {
  if (shape.packing == AffinePacking::kAwq) return 4 * words_for_rows(shape) * shape.columns;
  return static_cast<size_t>(shape.rows) * shape.columns * shape.bits / 8;
}

size_t zero_point_bytes(const MatrixSource& shape) { return 4 * words_for_rows(shape) * (shape.columns / shape.group); }

std::vector<float> unpack_codes(const MatrixSource& shape, std::span<const uint8_t> codes, int row) {
  std::vector<float> values(shape.columns);
  for (size_t column = 0; column < values.size(); ++column) {
    if (shape.packing == AffinePacking::kAwq) {
      values[column] = stream_number(codes, column * words_for_rows(shape), 1, shape.bits, place_of_row(shape, row));
    } else if (shape.packing == AffinePacking::kCompressedTensors) {
      values[column] = stream_number(codes, row * values.size() * shape.bits / 32, 1, shape.bits, column);
    } else {
      values[column] = stream_number(codes, row, shape.rows, shape.bits, column);
    }
  }
  return values;
}

std::vector<float> unpack_zero_points(const MatrixSource& shape, std::span<const uint8_t> zero_points, int row) {
  std::vector<float> values(shape.columns / shape.group, static_cast<float>(1 << (shape.bits - 1)));
  for (size_t group = 0; group < values.size() && !zero_points.empty(); ++group) {
    values[group] =
        shape.packing == AffinePacking::kCompressedTensors
            ? stream_number(zero_points, group, values.size(), shape.bits, row)
            : stream_number(zero_points, group * words_for_rows(shape), 1, shape.bits, place_of_row(shape, row));
    if (shape.packing == AffinePacking::kGptq) values[group] += 1;
  }
  return values;
}

}  // namespace lockstep::contract
