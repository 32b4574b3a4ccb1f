#include "backends/cpu/weights/integer_rows.h"

#include <cstring>

#include "backends/cpu/weights/formats.h"

namespace lockstep {
namespace {

// Of a tensor that is `runs` runs of equal length, bytes `first` to `first + count` of each.
std::vector<uint8_t> cut_runs(const ByteSource& tensor, size_t runs, size_t first, size_t count) {
  std::vector<uint8_t> bytes(runs * count);
  for (size_t run = 0; run < runs; ++run) {
    read_source(tensor, run * (tensor.size_bytes / runs) + first, count, &bytes[run * count]);
  }
  return bytes;
}

}  // namespace

IntegerRows::IntegerRows(const MatrixSource& source, int first_row, int rows) : skipped_(first_row % 32) {
  // Every stream starts a new word at a multiple of 32 rows.
  first_row -= skipped_;
  rows += skipped_;
  const size_t groups = source.columns / source.group;
  const size_t words = stream_words(source.columns, source.bits);
  // Each takes a tensor with `count` things for each row: of `each` bytes, or the numbers of `count` streams.
  const auto cut = [&](const ByteSource& tensor, size_t count, size_t each) {
    if (is_transposed(source.packing)) return cut_runs(tensor, count, first_row * each, rows * each);
    return cut_runs(tensor, 1, first_row * count * each, rows * count * each);
  };
  const auto cut_streams = [&](const ByteSource& tensor, size_t count) {
    const size_t first = 4 * stream_words(first_row, source.bits);
    const size_t length = 4 * stream_words(rows, source.bits);
    if (is_transposed(source.packing)) return cut_runs(tensor, count, first, length);
    return cut_runs(tensor, 1, first * count, length * count);
  };
  codes_ =
      source.packing == AffinePacking::kAwq ? cut_streams(source.codes, source.columns) : cut(source.codes, words, 4);
  scales_ = cut(source.scales, groups, scale_type_bytes(source.scale_type));
  if (source.biases.size_bytes > 0) zero_points_ = cut_streams(source.biases, groups);
  view_ = {codes_.data(),
           scales_.data(),
           zero_points_.empty() ? nullptr : zero_points_.data(),
           source.packing,
           source.scale_type,
           source.bits,
           source.group,
           rows,
           source.columns};
}

void IntegerRows::read(int row, uint32_t* words, uint8_t* scales) const {
  row += skipped_;
  const auto count = static_cast<int>(stream_words(view_.columns, view_.bits));
  for (int word = 0; word < count; ++word) {
    if (view_.packing == AffinePacking::kAwq) {
      uint32_t codes = 0;
      for (int at = 0; at < 8; ++at) codes |= view_.code(row, 8 * word + at) << (4 * at);
      words[word] = codes;
    } else {
      const size_t index = is_transposed(view_.packing) ? word * view_.rows + row : row * count + word;
      memcpy(&words[word], &codes_[4 * index], 4);
    }
  }
  const size_t each = scale_type_bytes(view_.scale_type);
  const int group = loaded_group(view_.group);
  uint8_t* zero_points = scales + view_.columns / group * each;
  for (int column = 0; column < view_.columns; column += group, scales += each, zero_points += each) {
    const uint32_t negated = view_.negated_zero_point_bits(row, column);
    memcpy(scales, &scales_[view_.scale_index(row, column) * each], each);
    memcpy(zero_points, &negated, each);
  }
}

}  // namespace lockstep
