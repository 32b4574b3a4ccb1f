#include "backends/cuda/repack.h"

#include "backends/cuda/launch.cuh"
#include "backends/cuda/unpack.cuh"

namespace lockstep::cuda {
namespace {

// One thread for each of `count` things.
struct LoadKernel : Kernel {
  static constexpr int kThreads = 256;
  static constexpr bool kLoadsWeights = true;

  __device__ static int64_t index() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }
  static dim3 grid(int64_t count) { return static_cast<unsigned>(ceil_div<int64_t>(count, kThreads)); }
};

struct FillFromRecipe : LoadKernel {
  Recipe recipe;
  uint64_t* words;
  int64_t count;

  __device__ void run(Turn turn) const {
    turn.wait();
    if (index() < count) words[index()] = recipe_word(recipe, index());
  }
};

struct ExpandScales : LoadKernel {
  const uint8_t* fixed;
  uint8_t* scales;
  int rows;
  int columns;

  __device__ void run(Turn turn) const {
    turn.wait();
    if (index() >= int64_t{rows} * columns) return;
    const auto row = static_cast<int>(index() / columns);
    const auto column = static_cast<int>(index() % columns);
    const uint8_t* slab = fixed + int64_t{row / 16} * (16 + 8 * columns);
    const uint8_t steps = slab[16 + row % 16 * (columns / 2) + column / 2];
    scales[index()] = static_cast<uint8_t>(slab[row % 16] + (column % 2 == 0 ? steps & 15 : steps >> 4));
  }
};

struct PatchScales : LoadKernel {
  const uint32_t* exceptions;
  uint8_t* scales;
  int count;

  __device__ void run(Turn turn) const {
    turn.wait();
    if (index() < count) scales[exceptions[index()] & 0xFFFFFF] = static_cast<uint8_t>(exceptions[index()] >> 24);
  }
};

// A thread packs one row's words of one unit, for one c.
struct Repack : LoadKernel {
  static constexpr int kLargestMxfp8Scale = 134;
  StoredPart part;
  Packed packed;
  Placement placement;
  int banks;  // that the part's columns are dealt over
  int32_t* unfit;

  __device__ uint8_t nvfp4_code(int64_t element) const { return part.codes[element / 2] >> (element % 2 * 4) & 15; }

  __device__ Bf16 widened(int64_t element) const {
    switch (part.format) {
      case WeightFormat::kBf16:
        return reinterpret_cast<const Bf16*>(part.codes)[element];
      case WeightFormat::kF16:
        return to_bf16(f16_to_float(reinterpret_cast<const uint16_t*>(part.codes)[element]));
      case WeightFormat::kF32:
        return to_bf16(reinterpret_cast<const float*>(part.codes)[element]);
      case WeightFormat::kNvfp4:
        return to_bf16(e2m1_to_float(nvfp4_code(element)) * e4m3_to_float(part.scales[element / 16]));
      default:
        return to_bf16(e4m3_to_float(part.codes[element]) * e8m0_to_float(part.scales[element / 32]));
    }
  }

  // Packed scales are positive and never zero, so those two cases go into the codes.
  __device__ uint32_t unscaled_bits(int64_t element) const {
    if (packed.format == Format::kBf16) return widened(element).bits;
    if (packed.format == Format::kMxfp8) {
      const uint32_t code = part.codes[element];
      if ((code & 0x7F) == 0x7F) *unfit = 1;
      return (code & 0x80) << 8 | (code & 0x7F) << 4;
    }
    const uint32_t scale = part.scales[element / 16];
    const uint32_t code = nvfp4_code(element) ^ (scale >> 4 & 8);
    return (scale & 0x7F) == 0 ? 0 : (code & 8) << 12 | (code & 7) << 6;
  }

  __device__ std::byte packed_scale(int64_t element) const {
    if (packed.format == Format::kNvfp4) {
      return static_cast<std::byte>(bits_of(e4m3_to_float(part.scales[element / 16] & 0x7F) * 0x1p118F) >> 20);
    }
    const int scale = part.scales[element / 32];
    if (scale > kLargestMxfp8Scale) *unfit = 1;
    return static_cast<std::byte>(scale + 120);
  }

  __device__ void run(Turn turn) const {
    turn.wait();
    const int c = thread_index() % 4;
    const int64_t row_unit = index() / 4;
    if (row_unit >= int64_t{part.rows} * banks * packed.units) return;
    const auto unit = static_cast<int>(row_unit % packed.units);
    const auto bank = static_cast<int>(row_unit / packed.units % banks);
    const auto row = static_cast<int>(row_unit / packed.units / banks);
    const int packed_row = placement.packed_row(row, part.rows);
    std::byte* to = packed.unit_at(placement.bank + bank, packed_row / kTileRows, unit);
    const int64_t first = int64_t{row} * part.columns + bank * packed.columns + unit * kUnitColumns;
    const int columns = packed.columns - unit * kUnitColumns;

    const int pairs_per_word = 8 / row_words(packed.format);
    for (int word = 0; word < row_words(packed.format); ++word) {
      uint32_t bits = 0;
      for (int i = 0; i < pairs_per_word; ++i) {
        const int column = (word * pairs_per_word + i) * 8 + 2 * c;
        const uint32_t low = column < columns ? unscaled_bits(first + column) : 0;
        const uint32_t high = column + 1 < columns ? unscaled_bits(first + column + 1) : 0;
        bits |= place_pair(packed.format, low | high << 16, i);
      }
      *reinterpret_cast<uint32_t*>(to + word_offset(packed_row % kTileRows, c, word)) = bits;
    }
    const int scales = row_scale_bytes(packed.format);
    if (c < scales && c * kUnitColumns / scales < columns) {
      to[scale_offset(packed.format, packed_row % kTileRows) + c] = packed_scale(first + c * kUnitColumns / scales);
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

void fill_from_recipe(Context& context, const Recipe& recipe, std::byte* to, size_t size_bytes) {
  const auto words = static_cast<int64_t>(ceil_div<size_t>(size_bytes, 8));
  launch(context, FillFromRecipe{{}, recipe, reinterpret_cast<uint64_t*>(to), words}, LoadKernel::grid(words));
}

void expand_scales(Context& context, const uint8_t* fixed, const uint32_t* exceptions, int exception_count,
                   uint8_t* scales, int rows, int columns) {
  launch(context, ExpandScales{{}, fixed, scales, rows, columns}, LoadKernel::grid(int64_t{rows} * columns));
  launch(context, PatchScales{{}, exceptions, scales, exception_count}, LoadKernel::grid(exception_count));
}

void repack(Context& context, const StoredPart& part, const Packed& packed, const Placement& placement,
            int32_t* unfit) {
  const int banks = part.columns / packed.columns;
  launch(context, Repack{{}, part, packed, placement, banks, unfit},
         LoadKernel::grid(int64_t{part.rows} * banks * packed.units * 4));
}

void copy_packed_rows(Context& context, const Packed& to, const Packed& from, int first, const int32_t* rows,
                      int count) {
  launch(context, CopyPackedRows{{}, to, from, rows, first, count}, LoadKernel::grid(int64_t{count} * from.units * 4));
}

}  // namespace lockstep::cuda
