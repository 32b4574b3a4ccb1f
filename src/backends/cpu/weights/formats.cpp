#include "backends/cpu/weights/formats.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/error.h"
#include "checkpoint/blocks/blocks.h"
#include "checkpoint/formats/affine_view.h"

namespace lockstep {
namespace {

template <typename Stored, typename ToFloat>
void read_rounded_row(const MatrixSource& source, int row, uint32_t* words, const ToFloat& convert) {
  std::vector<Stored> stored(source.columns);
  const size_t row_bytes = stored.size() * sizeof(Stored);
  read_source(source.codes, row * row_bytes, row_bytes, stored.data());
  for (int column = 0; column < source.columns; ++column) {
    words[column / 2] |= uint32_t{to_bf16(convert(stored[column])).bits} << (column % 2 * 16);
  }
}

void repeat_row_scale(const MatrixSource& source, int row, int times, uint8_t* scales) {
  const size_t each = scale_type_bytes(source.scale_type);
  uint32_t stored = 0;
  if (source.scales.size_bytes > 0) read_source(source.scales, row * each, each, &stored);
  const float scale = source.scales.size_bytes > 0 ? scale_at(&stored, source.scale_type, 0) : 1;
  for (int at = 0; at < times; ++at) memcpy(scales + at * sizeof scale, &scale, sizeof scale);
}

}  // namespace

PanelLayout panel_layout(const MatrixSource& source) {
  const auto scaled = [&](int code_bits, int group, int scale_bytes, int multiple) {
    if (source.columns % multiple != 0) {
      fail("{}: expected a multiple of {} columns, found {}", source.name, multiple, source.columns);
    }
    return PanelLayout{source.format, source.scale_type, source.columns, code_bits, group, scale_bytes};
  };
  const int scale_bytes = scale_type_bytes(source.scale_type);
  if (source.format == WeightFormat::kNvfp4) return scaled(4, 16, 1, source.compressed_scales ? 32 : 16);
  if (source.format == WeightFormat::kMxfp8) return scaled(8, 32, 1, 32);
  if (source.format == WeightFormat::kMxfp4) return scaled(4, 16, 1, 32);  // each scale twice, for NVFP4's kernels
  if (source.format == WeightFormat::kBlockFp8) return scaled(8, kFp8Block, scale_bytes, 4);
  if (source.format == WeightFormat::kFp8) {  // as blocks that are one row high
    PanelLayout layout = scaled(8, kFp8Block, sizeof(float), 4);
    layout.format = WeightFormat::kBlockFp8;
    layout.scale_type = ScaleType::kF32;
    return layout;
  }
  if (source.format == WeightFormat::kBlocks) {
    const BlockFacts& facts = facts_of(source.block);
    PanelLayout layout = scaled(facts.form.bits, facts.form.group, 2, facts.columns);
    layout.block = source.block;
    layout.form = facts.form;
    return layout;
  }
  if (source.format != WeightFormat::kAffine) return {.columns = source.columns};
  if (source.bits < 2 || source.bits > 8 || source.bits == 7) {
    fail("{}: expected 2, 3, 4, 5, 6 or 8 bits, found {}", source.name, source.bits);
  }
  if (source.group < 32 || source.group % 32 != 0) {
    fail("{}: expected groups of a multiple of 32, found {}", source.name, source.group);
  }
  PanelLayout layout = scaled(source.bits, loaded_group(source.group), scale_bytes, source.group);
  layout.has_zero_points = source.packing != AffinePacking::kMlx;
  return layout;
}

float weight_of(const PanelLayout& layout, uint32_t code, const std::byte* scale, const std::byte* bias) {
  const auto byte = static_cast<uint8_t>(code);
  switch (layout.format) {
    case WeightFormat::kNvfp4:
      return e2m1_to_float(byte) * e4m3_to_float(static_cast<uint8_t>(*scale));
    case WeightFormat::kMxfp4:
      return e2m1_to_float(byte) * e8m0_to_float(static_cast<uint8_t>(*scale));
    case WeightFormat::kMxfp8:
      return e4m3_to_float(byte) * e8m0_to_float(static_cast<uint8_t>(*scale));
    case WeightFormat::kBlockFp8:
      return e4m3_to_float(byte) * scale_at(scale, layout.scale_type, 0);
    case WeightFormat::kAffine: {
      const float step = scale_at(scale, layout.scale_type, 0);
      return std::fma(step, static_cast<float>(code & ((1U << layout.code_bits) - 1)),
                      scale_at(bias, layout.scale_type, 0) * (layout.has_zero_points ? step : 1));
    }
    default:
      return float_from_bits(code << 16);
  }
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

std::vector<std::byte> read_row_blocks(const MatrixSource& source, int row) {
  std::vector<std::byte> blocks(block_bytes(source.block, source.columns));
  read_source(source.codes, row * blocks.size(), blocks.size(), blocks.data());
  return blocks;
}

void read_fp4_blocks(const MatrixSource& source, int row, uint32_t* words, uint8_t* scales) {
  const std::vector<std::byte> blocks = read_row_blocks(source, row);
  const int group = facts_of(source.block).form.group;
  for (int first = 0; first < source.columns; first += kStripColumns) {
    const int columns = std::min(kStripColumns, source.columns - first);
    const Strip strip = unpack_strip(source.block, blocks.data(), first, columns);
    words = std::copy_n(strip.codes, columns / 8, words);
    for (int column = 0; column < columns; column += 16) *scales++ = static_cast<uint8_t>(strip.record(column / group));
  }
}

void read_row_words(const MatrixSource& source, int row, uint32_t* words) {
  const PanelLayout layout = panel_layout(source);
  std::fill_n(words, layout.words(), 0);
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
  const PanelLayout layout = panel_layout(source);
  const size_t count = static_cast<size_t>(layout.groups()) * layout.scale_bytes;
  if (count == 0) return;
  if (source.format == WeightFormat::kFp8) return repeat_row_scale(source, row, layout.groups(), scales);
  if (source.format == WeightFormat::kMxfp4) {
    read_source(source.scales, row * count / 2, count / 2, scales);
    for (size_t at = count; at-- > 0;) scales[at] = scales[at / 2];
    return;
  }
  if (!source.compressed_scales) {
    read_source(source.scales, (source.format == WeightFormat::kBlockFp8 ? row / kFp8Block : row) * count, count,
                scales);
    if (source.format == WeightFormat::kAffine) read_source(source.biases, row * count, count, scales + count);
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
