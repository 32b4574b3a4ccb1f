#include "backends/cuda/weights/packing_plan.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "backends/cuda/weights/row_scales.h"
#include "backends/cuda/weights/usual_layouts.h"
#include "base/error.h"
#include "checkpoint/blocks/blocks.h"
#include "checkpoint/formats/affine_view.h"

namespace lockstep::cuda {
namespace {

Format packed_format(const MatrixSource& part) {
  if (part.format == WeightFormat::kTrellis) return Format::kTrellis;
  if (part.format == WeightFormat::kBlockFp8 || part.format == WeightFormat::kAffine ||
      part.format == WeightFormat::kBlocks)
    return Format::kScaled;
  if (part.format == WeightFormat::kNvfp4 || part.format == WeightFormat::kMxfp4) return Format::kNvfp4;
  return part.format == WeightFormat::kMxfp8 || part.format == WeightFormat::kFp8 ? Format::kMxfp8 : Format::kBf16;
}

// Parts whose rows are interleaved need one format. Where they differ its codes are bf16, which holds all exactly.
Format common_format(std::span<const MatrixSource> parts, int columns) {
  const auto parts_in = [&](Format format) { return std::ranges::count(parts, format, packed_format); };
  if (parts_in(Format::kScaled) > 0) return Format::kScaled;
  const Format first = packed_format(parts.front());
  const bool whole_groups = first == Format::kBf16 || columns % (kUnitColumns / row_scale_bytes(first)) == 0;
  return parts_in(first) == std::ssize(parts) && whole_groups ? first : Format::kBf16;
}

using PartList = std::vector<const MatrixSource*>;

// The largest group that straddles no stored group, in any bank.
uint8_t common_group(const PartList& parts, int bank_columns) {
  int group = kScaledUnitColumns;
  for (const MatrixSource* part : parts) {
    if (part->format == WeightFormat::kAffine) group = std::min(group, loaded_group(part->group));
    if (part->format == WeightFormat::kBlocks) group = std::min<int>(group, facts_of(part->block).form.group);
  }
  const MatrixSource& first = *parts.front();
  if (bank_columns == first.columns) return static_cast<uint8_t>(group);
  if (bank_columns % kQuarterColumns != 0) {
    fail("{}: with group scales, the CUDA backend needs a stream's width to be a multiple of {}, found {}", first.name,
         kQuarterColumns, bank_columns);
  }
  return static_cast<uint8_t>(std::gcd(group, bank_columns));
}

// It holds any weights exactly, in 18 bits or more.
HalfLayout widest_half(const PartList& parts, int bank_columns) {
  return {HalfLayout::Codes::kBf16,
          HalfLayout::Scales::kTwoFloats,
          {.bits = 16, .group = common_group(parts, bank_columns), .has_offsets = true}};
}

HalfLayout common_half(const PartList& parts, MatrixLayout layout, int bank_columns) {
  using Codes = HalfLayout::Codes;
  using Scales = HalfLayout::Scales;
  const auto all = [&](auto member, auto value) {
    return std::ranges::count(parts, value, member) == std::ssize(parts);
  };
  const uint8_t group = common_group(parts, bank_columns);
  if (all(&MatrixSource::format, WeightFormat::kBlockFp8)) {
    const bool shares =
        layout.kind != MatrixLayout::Kind::kHcUp && std::ranges::all_of(parts, [](const MatrixSource* part) {
          return part->rows % kHalfRows == 0 && part->rows_before % kHalfRows == 0;
        });
    return {Codes::kE4m3, Scales::kFloat, {.bits = 8, .group = group}, shares};
  }
  if (all(&MatrixSource::format, WeightFormat::kBlocks) && all(&MatrixSource::block, parts.front()->block)) {
    const BlockFacts& facts = facts_of(parts.front()->block);
    if (bank_columns % std::min(facts.columns, kStripColumns) == 0) return half_of_blocks(facts.form);
  }
  if (!all(&MatrixSource::format, WeightFormat::kAffine)) return widest_half(parts, bank_columns);
  const auto with_biases = std::ranges::count(parts, AffinePacking::kMlx, &MatrixSource::packing);
  const Scales scales = with_biases != 0 && with_biases != std::ssize(parts) ? Scales::kTwoFloats
                        : all(&MatrixSource::scale_type, ScaleType::kBf16)   ? Scales::kBf16Pair
                        : all(&MatrixSource::scale_type, ScaleType::kF16)    ? Scales::kF16Pair
                                                                             : Scales::kTwoFloats;
  const auto bits = static_cast<uint8_t>(std::ranges::max(parts, {}, &MatrixSource::bits)->bits);
  return {Codes::kInteger,
          scales,
          {.bits = bits, .group = group, .has_offsets = true},
          false,
          with_biases == 0 && scales != Scales::kTwoFloats};
}

// A gate's rows are the first half of each tile. The halves may differ if both have integer codes.
ScaledLayout common_layout(std::span<const MatrixSource> parts, MatrixLayout layout, int bank_columns) {
  PartList all;
  std::array<PartList, 2> sides;
  for (const MatrixSource& part : parts) {
    sides.at(all.size() % 2).push_back(&part);
    all.push_back(&part);
  }
  if (layout.kind == MatrixLayout::Kind::kGated) {
    const HalfLayout gate = common_half(sides[0], layout, bank_columns);
    const HalfLayout up = common_half(sides[1], layout, bank_columns);
    if (gate.codes == HalfLayout::Codes::kInteger && up.codes == gate.codes) return {gate, up};
  }
  const HalfLayout half = common_half(all, layout, bank_columns);
  return {half, half};
}

// Enough slices to give every multiprocessor several warps when there is one row; a round reads several experts.
// `tiles` are those of all ranks. Changing this rule changes the bits of every product.
void choose_slices(Packed& packed, int tiles, bool experts) {
  const int wanted = experts ? 128 : 768;
  const int length = ceil_div(packed.columns, kUnitColumns);
  int slices = 1;
  while (slices < kMostSlices && tiles * slices < wanted && length >= 8 * slices) slices *= 2;
  packed.slice_units = ceil_div(packed.units, slices);
  packed.slices = ceil_div(packed.units, packed.slice_units);
}

int packed_rows(const MatrixLayout& layout, int rows) {
  if (layout.kind == MatrixLayout::Kind::kGated) return 2 * round_up(rows / 2, 8);
  return layout.kind == MatrixLayout::Kind::kHcUp ? rows / layout.streams * padded_streams(layout.streams) : rows;
}

// Whether two parts of a stacked matrix go into one band.
bool alike(const MatrixSource& a, const MatrixSource& b) {
  if (packed_format(a) != packed_format(b) || a.global_scale != b.global_scale) return false;
  if (has_row_scales(a) != has_row_scales(b)) return false;
  return packed_format(a) != Format::kScaled ||
         (a.format == b.format && a.bits == b.bits && a.group == b.group && a.scale_type == b.scale_type &&
          a.packing == b.packing && a.block == b.block);
}

// Every bank takes the room of the largest. Changing the rule for slices changes the bits of every product.
Packed plan_trellis(std::span<const MatrixSource> parts, MatrixLayout layout) {
  Packed packed{.format = Format::kTrellis,
                .tiles = 1,
                .columns = parts.front().columns,
                .units = 1,
                .banks = std::max(layout.experts, 1)};
  const size_t each = parts.size() / packed.banks;
  const int input_runs = ceil_div(packed.columns, kTurnedValues);
  size_t bank_bytes = 0;
  for (size_t first = 0; first < parts.size(); first += each)
    bank_bytes = std::max(bank_bytes, trellis_slots(parts.subspan(first, each), layout).back().end(input_runs));
  if (bank_bytes > INT32_MAX || each > kMostTrellisParts)
    fail("{}: in EXL3, the CUDA backend takes a matrix of up to 2 GiB and {} parts", parts.front().name,
         kMostTrellisParts);
  packed.unit_stride = static_cast<int>(bank_bytes);
  packed.trellis.parts = static_cast<int>(each);
  packed.trellis.is_gated = layout.kind == MatrixLayout::Kind::kGated;
  int stored_runs = 0;
  for (const MatrixSource& part : parts.first(packed.trellis.is_gated ? 1 : each)) {
    packed.trellis.runs += ceil_div(part.rows, kTurnedValues);
    stored_runs += part.continues ? 0 : ceil_div(part.stored_rows(), kTurnedValues);
  }
  const int wanted = layout.experts > 0 ? 16 : 160;
  int slices = 1;
  while (slices < kMostSlices && stored_runs * slices < wanted && input_runs >= 4 * slices) slices *= 2;
  packed.slice_units = ceil_div(input_runs, slices);
  packed.slices = ceil_div(input_runs, packed.slice_units);
  return packed;
}

Packed plan_packing(std::span<const MatrixSource> parts, MatrixLayout layout) {
  if (parts.front().format == WeightFormat::kTrellis) return plan_trellis(parts, layout);
  const int column_banks = layout.kind == MatrixLayout::Kind::kHcDown ? layout.streams : 1;
  const std::span<const MatrixSource> bank = parts.first(parts.size() / std::max(layout.experts, 1));
  const int rows = total_rows(bank);
  int stored_rows = 0;
  for (const MatrixSource& part : bank) stored_rows += part.continues ? 0 : part.stored_rows();
  Packed packed;
  packed.banks = std::max(layout.experts, column_banks);
  packed.tiles = ceil_div(packed_rows(layout, rows), kTileRows);
  packed.columns = parts.front().columns / column_banks;
  const Format format = common_format(parts, packed.columns);
  packed.set_format(format, format == Format::kScaled ? with_usual_index(common_layout(parts, layout, packed.columns))
                                                      : ScaledLayout{});
  packed.units = ceil_div(packed.columns, packed.unit_columns());
  choose_slices(packed, ceil_div(packed_rows(layout, stored_rows), kTileRows), layout.experts > 0);
  return packed;
}

}  // namespace

std::vector<TrellisSlot> trellis_slots(std::span<const MatrixSource> parts, MatrixLayout layout) {
  std::vector<TrellisSlot> slots;
  for (const MatrixSource& part : parts) {
    const size_t offset = slots.empty() ? kTrellisListBytes : slots.back().end(ceil_div(part.columns, kTurnedValues));
    const int first_row = layout.kind == MatrixLayout::Kind::kGated ? 0 : total_rows(parts.first(slots.size()));
    slots.push_back({static_cast<uint32_t>(std::min<size_t>(offset, UINT32_MAX)), first_row, part.rows, part.trellis});
  }
  return slots;
}

int total_rows(std::span<const MatrixSource> parts) {
  int rows = 0;
  for (const MatrixSource& part : parts) rows += part.rows;
  return rows;
}

std::unique_ptr<PackedMatrix> plan_matrix(std::span<const MatrixSource> parts, MatrixLayout layout) {
  const size_t banks = std::max(layout.experts, 1);
  const bool stacked = layout.kind == MatrixLayout::Kind::kStacked;
  if (parts.size() < banks) fail("load: a matrix needs at least one part");
  if (layout.streams > 8) fail("{}: the CUDA backend takes up to 8 streams, found {}", parts[0].name, layout.streams);
  if (layout.experts > 0 && stacked && parts.size() / banks > 1) {
    fail("{}: expected one part for each expert, found {}", parts[0].name, parts.size() / banks);
  }
  auto matrix = std::make_unique<PackedMatrix>(total_rows(parts.first(parts.size() / banks)), parts.front().columns);
  for (size_t first = 0, end = 1; first < parts.size(); first = end++) {
    while (end < parts.size() && (!stacked || layout.experts > 0 || alike(parts[end], parts[first]))) ++end;
    const std::span<const MatrixSource> own = parts.subspan(first, end - first);
    matrix->bands.push_back({.packed = plan_packing(own, layout),
                             .first_row = total_rows(parts.first(first)),
                             .rows = total_rows(own.first(own.size() / banks)),
                             .parts = own.size()});
    plan_row_scales(matrix->bands.back(), own, layout);
  }
  return matrix;
}

}  // namespace lockstep::cuda
