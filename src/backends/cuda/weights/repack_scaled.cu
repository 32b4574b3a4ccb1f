// Packs matrices with group scales (scaled.h). Eight threads share a row's unit: one for each c and each 64 columns.
#include "backends/cuda/primitives/arithmetic.cuh"
#include "backends/cuda/weights/stored.cuh"

namespace lockstep::cuda {
namespace {

using Codes = ScaledLayout::Codes;
using Scales = ScaledLayout::Scales;

constexpr int kRowThreads = 8;

__device__ int own_first_column() { return thread_index() % kRowThreads / 4 * 64 + thread_index() % 4 * 2; }

struct RepackScaled : LoadKernel {
  const StoredPart* parts;
  Packed packed;
  int32_t* unfit;

  __device__ uint32_t code(const StoredPart& part, int64_t element) const {
    if (packed.layout.codes == Codes::kUnsigned) return stored_affine_code(part, element);
    if (packed.layout.codes == Codes::kBf16) return widened(part, element).bits;
    if ((part.codes[element] & 0x7F) == 0x7F) *unfit = 1;
    return part.codes[element];
  }

  // Bits `shift` and up of each code.
  __device__ void pack_plane(const StoredPart& part, const RowUnit& at, int shift, int width) const {
#pragma unroll 1
    for (int byte = 0; byte < 2 * width; ++byte) {
      const int first = own_first_column() + byte / 2 * (64 / width) + byte % 2;
      uint32_t bits = 0;
#pragma unroll 1
      for (int bit = 0, column = first; bit < 8 && column < at.columns; bit += width, column += 8) {
        bits |= (code(part, at.element + column) >> shift & ((1U << width) - 1)) << bit;
      }
      at.to[ScaledLayout::byte_offset(at.tile_row, first, shift + byte / 2)] = static_cast<std::byte>(bits);
    }
  }

  __device__ void pack_scales(const StoredPart& part, const RowUnit& at, int group) const {
    const ScaledLayout& layout = packed.layout;
    const int offset = group * kRunColumns << layout.group_shift;
    if (offset >= at.columns) return;
    auto* to = reinterpret_cast<uint32_t*>(at.to + layout.scale_offset(at.tile_row, group));
    float scale = 1;
    float bias = 0;
    if (part.format == WeightFormat::kBlockFp8) {
      const int block = at.row / kFp8Block * ceil_div(part.columns, kFp8Block) + (at.column + offset) / kFp8Block;
      scale = scale_at(part.scales, part.scale_type, block);
    } else if (part.format == WeightFormat::kAffine) {
      const AffineView view = affine_view(part);
      const int column = at.column + offset;
      if (layout.scales != Scales::kTwoFloats) {
        const size_t index = view.scale_index(at.row, column);
        const uint32_t high = layout.has_zero_points ? view.negated_zero_point_bits(at.row, column)
                                                     : reinterpret_cast<const uint16_t*>(part.biases)[index];
        *to = reinterpret_cast<const uint16_t*>(part.scales)[index] | high << 16;
        return;
      }
      scale = view.scale(at.row, column);
      bias = view.bias(at.row, column);
    }
    *to = bits_of(scale);
    if (layout.scales == Scales::kTwoFloats) to[layout.scale_bytes() / 4] = bits_of(bias);
  }

  __device__ void run(Turn turn) const {
    turn.wait();
    const StoredPart part = parts[blockIdx.y];
    if (index() / kRowThreads >= RowUnit::count(part, packed)) return;
    const RowUnit at(part, packed, static_cast<uint32_t>(index() / kRowThreads));
    const int low = low_plane_bits(packed.layout.bits);
    pack_plane(part, at, 0, low);
    pack_plane(part, at, low, packed.layout.bits - low);
    if (thread_index() % kRowThreads < packed.layout.groups()) pack_scales(part, at, thread_index() % kRowThreads);
  }
};

struct CopyScaledRows : LoadKernel {
  Packed to;
  Packed from;
  const int32_t* rows;
  int first;
  int count;

  __device__ void run(Turn turn) const {
    turn.wait();
    const auto i = static_cast<int>(index() / kRowThreads / from.units);
    const auto unit = static_cast<int>(index() / kRowThreads % from.units);
    if (i >= count) return;
    const int source_row = rows[i] % kTileRows;
    const int target_row = (first + i) % kTileRows;
    const std::byte* source = from.unit_at(0, rows[i] / kTileRows, unit);
    std::byte* target = to.unit_at(0, (first + i) / kTileRows, unit);
    for (int byte = 0; byte < 2 * from.layout.bits; ++byte) {
      const int column = own_first_column() + byte % 2;
      target[ScaledLayout::byte_offset(target_row, column, byte / 2)] =
          source[ScaledLayout::byte_offset(source_row, column, byte / 2)];
    }
    const int group = thread_index() % 4;
    const int word = thread_index() % kRowThreads / 4;
    if (group >= from.layout.groups() || (word == 1 && from.layout.scales != Scales::kTwoFloats)) return;
    *reinterpret_cast<uint32_t*>(target + to.layout.scale_offset(target_row, group) + word * to.layout.scale_bytes()) =
        *reinterpret_cast<const uint32_t*>(source + from.layout.scale_offset(source_row, group) +
                                           word * from.layout.scale_bytes());
  }
};

}  // namespace

void repack_scaled(Context& context, const StagedParts& parts, const Packed& packed, int32_t* unfit) {
  launch(context, RepackScaled{{}, parts.on_device, packed, unfit}, row_unit_grid(parts, packed, kRowThreads));
}

void copy_scaled_rows(Context& context, const Packed& to, const Packed& from, int first, const int32_t* rows,
                      int count) {
  launch(context, CopyScaledRows{{}, to, from, rows, first, count},
         LoadKernel::grid(int64_t{count} * from.units * kRowThreads));
}

}  // namespace lockstep::cuda
