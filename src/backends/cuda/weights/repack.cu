#include "backends/cuda/weights/repack.h"

#include "backends/cuda/matmul/unpack.cuh"
#include "backends/cuda/trellis/trellis.h"
#include "backends/cuda/weights/stored.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kLargestMxfp8Scale = 134;

struct FillFromRecipes : LoadKernel {
  const RecipeFill* fills;

  __device__ void run(Turn turn) const {
    turn.wait();
    const RecipeFill& fill = fills[blockIdx.y];
    if (index() < fill.count) fill.words[index()] = recipe_word(fill.recipe, fill.first + index());
  }
};

struct ExpandScales : LoadKernel {
  const StoredPart* parts;

  __device__ void run(Turn turn) const {
    turn.wait();
    const StoredPart& part = parts[blockIdx.y];
    const int columns = part.columns / 16;
    if (part.compressed_scales == nullptr || index() >= int64_t{part.stored_rows} * columns) return;
    const auto row = static_cast<int>(index() / columns);
    const auto column = static_cast<int>(index() % columns);
    const uint8_t* slab = part.compressed_scales + int64_t{row / 16} * (16 + 8 * columns);
    const uint8_t steps = slab[16 + row % 16 * (columns / 2) + column / 2];
    part.scales[index()] = static_cast<uint8_t>(slab[row % 16] + (column % 2 == 0 ? steps & 15 : steps >> 4));
  }
};

struct PatchScales : LoadKernel {
  const StoredPart* parts;

  __device__ void run(Turn turn) const {
    turn.wait();
    const StoredPart& part = parts[blockIdx.y];
    if (index() >= part.exception_count) return;
    part.scales[part.exceptions[index()] & 0xFFFFFF] = static_cast<uint8_t>(part.exceptions[index()] >> 24);
  }
};

// A thread packs one row's words of one unit, for one c.
template <Format F>
struct Repack : LoadKernel {
  const StoredPart* parts;
  Packed packed;
  int32_t* unfit;

  // Packed scales are positive and never zero, so those two cases go into the codes.
  __device__ uint32_t unscaled_bits(const StoredPart& part, int64_t element) const {
    if (F == Format::kBf16) return widened(part, element).bits;
    if (F == Format::kMxfp8) {
      const uint32_t code = part.codes[element];
      if ((code & 0x7F) == 0x7F) *unfit = 1;
      return (code & 0x80) << 8 | (code & 0x7F) << 4;
    }
    const bool is_mxfp4 = part.format == WeightFormat::kMxfp4;
    const uint32_t scale = is_mxfp4 ? fp4_scale(part, element) >= kLeastMxfp4Scale : fp4_scale(part, element);
    const uint32_t code = fp4_code(part, element) ^ (scale >> 4 & 8);
    return (scale & 0x7F) == 0 ? 0 : (code & 8) << 12 | (code & 7) << 6;
  }

  __device__ std::byte packed_scale(const StoredPart& part, int64_t element) const {
    if (F == Format::kNvfp4 && part.format == WeightFormat::kMxfp4) {
      const int scale = fp4_scale(part, element);
      if (scale > kLargestMxfp4Scale) *unfit = 1;
      return static_cast<std::byte>(max(scale - kLeastMxfp4Scale, 0) << 3);
    }
    if (F == Format::kNvfp4) {
      return static_cast<std::byte>(bits_of(e4m3_to_float(fp4_scale(part, element) & 0x7F) * 0x1p118F) >> 20);
    }
    const int scale = part.format == WeightFormat::kFp8 ? 127 : part.scales[element / 32];
    if (scale > kLargestMxfp8Scale) *unfit = 1;
    return static_cast<std::byte>(scale + 120);
  }

  __device__ void run(Turn turn) const {
    turn.wait();
    const StoredPart part = parts[blockIdx.y];
    if (index() / 4 >= RowUnit::count(part, packed)) return;
    const RowUnit at(part, packed, static_cast<uint32_t>(index() / 4));
    const int c = thread_index() % 4;
    constexpr int kPairsPerWord = 8 / row_words(F);
#pragma unroll 1
    for (int word = 0; word < row_words(F); ++word) {
      uint32_t bits = 0;
#pragma unroll
      for (int i = 0; i < kPairsPerWord; ++i) {
        const int column = (word * kPairsPerWord + i) * 8 + 2 * c;
        const uint32_t low = column < at.columns ? unscaled_bits(part, at.element + column) : 0;
        const uint32_t high = column + 1 < at.columns ? unscaled_bits(part, at.element + column + 1) : 0;
        bits |= place_pair(F, low | high << 16, i);
      }
      *reinterpret_cast<uint32_t*>(at.to + word_offset(at.tile_row, c, word)) = bits;
    }
    if constexpr (F != Format::kBf16) {
      const int column = c * (kUnitColumns / row_scale_bytes(F));
      if (column < min(at.columns, kUnitColumns))
        at.to[scale_offset(F, at.tile_row) + c] = packed_scale(part, at.element + column);
    }
  }
};

struct CopyPackedRows : LoadKernel {
  Packed to;
  Packed from;
  const int32_t* rows;
  int first;
  int count;

  // One group of 32 bf16 columns as MXFP8. Each of the row's four threads finds the group's scale for itself.
  __device__ static void narrow_group(const std::byte* source, int source_row, std::byte* target, int target_row,
                                      int group) {
    const int c = thread_index() % 4;
    uint32_t largest = 0;
    for (int i = 0; i < 16; ++i) {
      const uint32_t pair = unpack_pair<Format::kBf16>(source, source_row, 4 * group + i / 4, i % 4);
      largest = max(largest, max(pair & 0x7FFFU, pair >> 16 & 0x7FFFU));
    }
    // The exponent of the multiplier that brings the largest code, which rounds to 256 at most, back to its value.
    const int exponent = min(static_cast<int>(largest >> 7) + 113, 253);
    const float inverse = float_from_bits(static_cast<uint32_t>(254 - exponent) << 23);
    const auto code = [&](float value) {
      const uint32_t magnitude = min((bits_of(fabsf(value) * inverse) + 0x80000U) >> 20, 0x7FU);
      return (bits_of(value) >> 16 & 0x8000U) | magnitude << 4;
    };
    for (int word = 2 * group; word < 2 * group + 2; ++word) {
      uint32_t bits = 0;
      for (int i = 0; i < 2; ++i) {
        const uint32_t pair = unpack_pair<Format::kBf16>(source, source_row, 2 * word + i, c);
        bits |= place_pair(Format::kMxfp8, code(low_float(pair)) | code(high_float(pair)) << 16, i);
      }
      *reinterpret_cast<uint32_t*>(target + word_offset(target_row, c, word)) = bits;
    }
    if (c == 0) target[scale_offset(Format::kMxfp8, target_row) + group] = static_cast<std::byte>(exponent);
  }

  __device__ void run(Turn turn) const {
    turn.wait();
    const int c = thread_index() % 4;
    const auto i = static_cast<int>(index() / 4 / from.units);
    const auto unit = static_cast<int>(index() / 4 % from.units);
    if (i >= count) return;
    const int source_row = rows[i] % kTileRows;
    const int target_row = (first + i) % kTileRows;
    const std::byte* source = from.unit_at(0, rows[i] / kTileRows, unit);
    std::byte* target = to.unit_at(0, (first + i) / kTileRows, unit);
    if (from.scales != nullptr && unit == 0 && c == 0) const_cast<float*>(to.scales)[first + i] = from.scales[rows[i]];
    if (to.format != from.format) {
      for (int group = 0; group < 2; ++group) narrow_group(source, source_row, target, target_row, group);
      return;
    }
    for (int word = 0; word < row_words(from.format); ++word) {
      *reinterpret_cast<uint32_t*>(target + word_offset(target_row, c, word)) =
          *reinterpret_cast<const uint32_t*>(source + word_offset(source_row, c, word));
    }
    if (c < row_scale_bytes(from.format)) {
      target[scale_offset(from.format, target_row) + c] = source[scale_offset(from.format, source_row) + c];
    }
  }
};

}  // namespace

void fill_from_recipes(Context& context, const StagedList<RecipeFill>& fills) {
  int64_t most = 0;
  for (const RecipeFill& fill : fills.on_host) most = std::max(most, fill.count);
  launch(context, FillFromRecipes{{}, fills.on_device}, LoadKernel::grid(most, fills.on_host.size()));
}

void repack(Context& context, const StagedParts& parts, const Packed& packed, int32_t* unfit) {
  int64_t most_scales = 0;
  int most_exceptions = 0;
  for (const StoredPart& part : parts.on_host) {
    if (part.compressed_scales != nullptr)
      most_scales = std::max(most_scales, int64_t{part.stored_rows} * part.columns / 16);
    most_exceptions = std::max(most_exceptions, part.exception_count);
  }
  launch(context, ExpandScales{{}, parts.on_device}, LoadKernel::grid(most_scales, parts.on_host.size()));
  launch(context, PatchScales{{}, parts.on_device}, LoadKernel::grid(most_exceptions, parts.on_host.size()));
  const dim3 grid = row_unit_grid(parts, packed, 4);
  switch (packed.format) {
    case Format::kBf16:
      return launch(context, Repack<Format::kBf16>{{}, parts.on_device, packed, unfit}, grid);
    case Format::kMxfp8:
      return launch(context, Repack<Format::kMxfp8>{{}, parts.on_device, packed, unfit}, grid);
    case Format::kNvfp4:
      return launch(context, Repack<Format::kNvfp4>{{}, parts.on_device, packed, unfit}, grid);
    case Format::kScaled:
      return repack_scaled(context, parts, packed, unfit);
    case Format::kTrellis:
      return repack_trellis(context, parts, packed);
  }
}

void copy_packed_rows(Context& context, const Packed& to, const Packed& from, int first, const int32_t* rows,
                      int count) {
  if (from.has_group_scales()) return copy_scaled_rows(context, to, from, first, rows, count);
  launch(context, CopyPackedRows{{}, to, from, rows, first, count}, LoadKernel::grid(int64_t{count} * from.units * 4));
}

}  // namespace lockstep::cuda
