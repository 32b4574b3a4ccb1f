// Packs matrices with group scales (scaled.h). Four threads share a row's unit, one for each c.
#include "backends/cuda/primitives/arithmetic.cuh"
#include "backends/cuda/weights/stored.cuh"

namespace lockstep::cuda {
namespace {

using Codes = HalfLayout::Codes;
using Scales = HalfLayout::Scales;

constexpr int kRowThreads = 4;

// Where one row's share of a unit lies.
struct HalfRow {
  HalfLayout layout;
  std::byte* half;
  int row;

  __device__ HalfRow(const ScaledLayout& whole, std::byte* unit, int tile_row)
      : layout(whole.half_of(tile_row)), half(unit + whole.half_offset(tile_row)), row(tile_row % kHalfRows) {}

  // This thread's word `index`, counted through both planes.
  [[nodiscard]] __device__ uint32_t& word(int index) const {
    const int low = low_plane_bits(layout.form.bits);
    const int thread = row * 4 + thread_index() % kRowThreads;
    const int offset = index < low ? plane_word_offset(0, low, thread, index)
                                   : plane_word_offset(low, layout.form.bits - low, thread, index - low);
    return *reinterpret_cast<uint32_t*>(half + offset);
  }
  // Of a grid: the whole words of one of the row's threads, and the last bits of all four.
  [[nodiscard]] __device__ uint32_t& grid_word(int c, int index) const {
    return reinterpret_cast<uint32_t*>(half)[32 * index + 4 * row + c];
  }
  [[nodiscard]] __device__ uint16_t* last_grid_bits() const {
    return reinterpret_cast<uint16_t*>(half) + layout.form.bits / 8 * 64 + row * (layout.form.bits % 8);
  }
  template <typename T>
  [[nodiscard]] __device__ T* record() const {
    return reinterpret_cast<T*>(half + layout.record_offset(row));
  }
};

struct RepackScaled : LoadKernel {
  const StoredPart* parts;
  Packed packed;
  int32_t* unfit;

  __device__ uint32_t code(const StoredPart& part, const HalfLayout& layout, int64_t element) const {
    if (layout.codes == Codes::kBf16) return widened(part, element).bits;
    if (part.block != BlockType::kPlain) return stored_block_code(part, element);
    if (layout.codes == Codes::kInteger) return stored_affine_code(part, element);
    if ((part.codes[element] & 0x7F) == 0x7F) *unfit = 1;
    return part.codes[element];
  }

  __device__ void pack_planes(const StoredPart& part, const RowUnit& at, const HalfRow& to) const {
    const BlockForm& form = to.layout.form;
    const int low = low_plane_bits(form.bits);
#pragma unroll 1
    for (int index = 0; index < form.bits; ++index) {
      const int first = index < low ? 0 : low;
      const int width = index < low ? low : form.bits - low;
      uint32_t bits = 0;
#pragma unroll 1
      for (int own = 0; own < 32 / width; ++own) {
        const int pair = (index - first) * 16 / width + own / 2;
        const int column = pair * 8 + thread_index() % kRowThreads * 2 + own % 2;
        if (column >= at.columns) break;
        const int shift =
            form.codes == BlockForm::Codes::kTable ? 4 * own : own % 2 * 16 + plane_bit(first, width, pair) % 16;
        bits |= (code(part, to.layout, at.element + column) >> first & ((1U << width) - 1)) << shift;
      }
      to.word(index) = bits;
    }
  }

  // Of thread c, in the quarter that starts at `element`.
  __device__ static uint32_t grid_code(const StoredPart& part, const BlockForm& form, int64_t element, int c) {
    const int signs = form.indexes * form.index_bits;
    if (form.bits - signs != kGridRun) return stored_block_code(part, element + c * kGridRun);
    uint32_t code = 0;
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const uint32_t stored = stored_block_code(part, element + (shares_runs(form) ? c % 2 * 2 + half : c) * kGridRun);
      const int from = shares_runs(form) ? c / 2 : half;
      if (half < form.indexes)
        code |= (stored >> from * form.index_bits & ((1U << form.index_bits) - 1)) << half * form.index_bits;
      for (int i = 0; i < 4; ++i) code |= (stored >> (signs + 4 * from + i) & 1) << (signs + sign_bit(4 * half + i));
    }
    return code;
  }

  __device__ static void pack_grid(const StoredPart& part, const RowUnit& at, const HalfRow& to) {
    const BlockForm& form = to.layout.form;
    uint16_t* next = to.last_grid_bits();
    uint64_t last = 0;
    int last_filled = 0;
#pragma unroll 1
    for (int c = 0; c < kRowThreads; ++c) {
      uint64_t window = 0;
      int filled = 0;
      int words = 0;
#pragma unroll 1
      for (int column = 0; column < kScaledUnitColumns; column += kQuarterColumns) {
        window |= uint64_t{grid_code(part, form, at.element + column, c)} << filled;
        for (filled += form.bits; filled >= 32; filled -= 32, window >>= 32)
          to.grid_word(c, words++) = static_cast<uint32_t>(window);
      }
      last |= window << last_filled;
      for (last_filled += filled; last_filled >= 16; last_filled -= 16, last >>= 16)
        *next++ = static_cast<uint16_t>(last);
    }
  }

  __device__ static void pack_record(const StoredPart& part, const RowUnit& at, const HalfRow& to) {
    const StripRecord record = make_record(to.layout.form, min(at.columns, kScaledUnitColumns),
                                           [&](int column) { return stored_block_factors(part, at.element + column); });
#pragma unroll
    for (int half = 0; half < kMostRecordHalves; ++half) {
      if (2 * half < to.layout.record_bytes) to.record<uint16_t>()[half] = record.halves[half];
    }
  }

  __device__ static void pack_group(const StoredPart& part, const RowUnit& at, const HalfRow& to, int offset) {
    const HalfLayout& layout = to.layout;
    const int group = offset >> layout.group_shift;
    const int column = at.column + offset;
    GroupFactors factors{1, 0};
    if (part.format == WeightFormat::kBlockFp8) {
      const int block = at.row / kFp8Block * ceil_div(part.columns, kFp8Block) + column / kFp8Block;
      factors.scale = scale_at(part.scales, part.scale_type, block);
    } else if (part.format == WeightFormat::kBlocks) {
      factors = block_weight(part, at.element + offset).factors;
    } else if (part.format == WeightFormat::kAffine) {
      const AffineView view = affine_view(part);
      if (layout.scales != Scales::kTwoFloats) {
        const size_t index = view.scale_index(at.row, column);
        const uint32_t high = layout.has_zero_points ? view.negated_zero_point_bits(at.row, column)
                                                     : reinterpret_cast<const uint16_t*>(part.biases)[index];
        to.record<uint32_t>()[group] = reinterpret_cast<const uint16_t*>(part.scales)[index] | high << 16;
        return;
      }
      factors = {view.scale(at.row, column), view.bias(at.row, column)};
    }
    if (layout.scales == Scales::kFloat) {
      to.record<float>()[group] = factors.scale;
    } else {
      to.record<GroupFactors>()[group] = factors;
    }
  }

  __device__ void run(Turn turn) const {
    turn.wait();
    const StoredPart part = parts[blockIdx.y];
    if (index() / kRowThreads >= RowUnit::count(part, packed)) return;
    const RowUnit at(part, packed, static_cast<uint32_t>(index() / kRowThreads));
    const HalfRow to(packed.layout, at.to, at.tile_row);
    const int c = thread_index() % kRowThreads;
    if (to.layout.form.codes != BlockForm::Codes::kGrid) {
      pack_planes(part, at, to);
    } else if (c == 0) {
      pack_grid(part, at, to);
    }
    const bool is_of_blocks = to.layout.scales != Scales::kTwoFloats && part.format == WeightFormat::kBlocks;
    if (is_of_blocks) return c == 0 ? pack_record(part, at, to) : void();
    const int group = to.layout.form.group;
#pragma unroll 1
    for (int offset = c * group; offset < min(at.columns, kScaledUnitColumns); offset += kRowThreads * group)
      pack_group(part, at, to, offset);
  }
};

struct CopyScaledRows : LoadKernel {
  Packed to;
  Packed from;
  const int32_t* rows;
  int first;
  int count;

  __device__ static void copy_halves(uint16_t* target, const uint16_t* source, int halves) {
    for (int half = thread_index() % kRowThreads; half < halves; half += kRowThreads) target[half] = source[half];
  }

  __device__ void run(Turn turn) const {
    turn.wait();
    const auto i = static_cast<int>(index() / kRowThreads / from.units);
    const auto unit = static_cast<int>(index() / kRowThreads % from.units);
    if (i >= count) return;
    const HalfRow source(from.layout, from.unit_at(0, rows[i] / kTileRows, unit), rows[i] % kTileRows);
    const HalfRow target(to.layout, to.unit_at(0, (first + i) / kTileRows, unit), (first + i) % kTileRows);
    const BlockForm& form = source.layout.form;
    if (form.codes == BlockForm::Codes::kGrid) {
      const int c = thread_index() % kRowThreads;
      for (int word = 0; word < form.bits / 8; ++word) target.grid_word(c, word) = source.grid_word(c, word);
      copy_halves(target.last_grid_bits(), source.last_grid_bits(), form.bits % 8);
    } else {
      for (int word = 0; word < form.bits; ++word) target.word(word) = source.word(word);
    }
    copy_halves(target.record<uint16_t>(), source.record<uint16_t>(), source.layout.record_bytes / 2);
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
