#include "backends/cpu/formats.h"

#include <algorithm>
#include <vector>

#include "base/error.h"

namespace lockstep {
namespace {

std::array<float, 256> tabulate_bytes(float (*decode)(uint8_t)) {
  std::array<float, 256> table{};
  for (int code = 0; code < 256; ++code) table[code] = decode(static_cast<uint8_t>(code));
  return table;
}

template <typename Stored, typename ToFloat>
void read_rounded_row(const MatrixSource& source, int row, uint32_t* words, const ToFloat& convert) {
  std::vector<Stored> stored(source.columns);
  const size_t row_bytes = stored.size() * sizeof(Stored);
  read_source(source.codes, row * row_bytes, row_bytes, stored.data());
  for (int column = 0; column < source.columns; ++column) {
    words[column / 2] |= uint32_t{to_bf16(convert(stored[column])).bits} << (column % 2 * 16);
  }
}

}  // namespace

RowLayout row_layout(WeightFormat format, int columns) {
  if (format == WeightFormat::kNvfp4) return {4, 16, columns / 8, columns / 16};
  if (format == WeightFormat::kMxfp8) return {8, 32, columns / 4, columns / 32};
  return {16, 0, ceil_div(columns, 2), 0};
}

const std::array<float, 256>& scale_table(WeightFormat format) {
  static const std::array<float, 256> e4m3 = tabulate_bytes(e4m3_to_float);
  static const std::array<float, 256> e8m0 = tabulate_bytes(e8m0_to_float);
  return format == WeightFormat::kNvfp4 ? e4m3 : e8m0;
}

void read_source(const ByteSource& source, size_t offset, size_t size_bytes, void* out) {
  if (offset + size_bytes > source.size_bytes) {
    fail("expected a tensor of at least {} bytes, found {}", offset + size_bytes, source.size_bytes);
  }
  auto* bytes = static_cast<std::byte*>(out);
  if (!source.recipe) {
    std::copy_n(source.mapped + offset, size_bytes, bytes);
    return;
  }
  for (size_t done = 0; done < size_bytes;) {
    const size_t skipped = (offset + done) % 8;
    const size_t taken = std::min(8 - skipped, size_bytes - done);
    const uint64_t word = recipe_word(*source.recipe, (offset + done) / 8) >> (8 * skipped);
    memcpy(bytes + done, &word, taken);
    done += taken;
  }
}

void read_row_words(const MatrixSource& source, int row, uint32_t* words) {
  const RowLayout layout = row_layout(source.format, source.columns);
  std::fill_n(words, layout.words, 0);
  if (source.format == WeightFormat::kF16) {
    read_rounded_row<uint16_t>(source, row, words, f16_to_float);
  } else if (source.format == WeightFormat::kF32) {
    read_rounded_row<uint32_t>(source, row, words, float_from_bits);
  } else {
    const size_t row_bytes = static_cast<size_t>(source.columns) * layout.code_bits / 8;
    read_source(source.codes, row * row_bytes, row_bytes, words);
  }
}

void read_row_scales(const MatrixSource& source, int row, uint8_t* scales) {
  const size_t count = row_layout(source.format, source.columns).scales;
  if (count == 0) return;
  if (!source.compressed_scales) {
    read_source(source.scales, row * count, count, scales);
    return;
  }
  const size_t slab = row / 16 * (16 + 8 * count);
  uint8_t base = 0;
  read_source(source.scales, slab + row % 16, 1, &base);
  read_source(source.scales, slab + 16 + row % 16 * count / 2, count / 2, scales);
  // From the end, so that each pair of nibbles is read before it is overwritten.
  for (size_t at = count; at-- > 0;) scales[at] = base + ((scales[at / 2] >> (at % 2 * 4)) & 15);
}

}  // namespace lockstep
