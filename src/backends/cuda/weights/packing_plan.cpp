#include "backends/cuda/weights/packing_plan.h"

#include <algorithm>

#include "backends/cuda/weights/row_scales.h"
#include "base/error.h"
#include "checkpoint/formats/affine_view.h"

namespace lockstep::cuda {
namespace {

Format packed_format(const MatrixSource& part) {
  if (part.format == WeightFormat::kBlockFp8 || part.format == WeightFormat::kAffine) return Format::kScaled;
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

// The largest group that straddles no stored group, in any bank.
uint8_t common_group_shift(std::span<const MatrixSource> parts, int bank_columns) {
  int group = kScaledUnitColumns;
  for (const MatrixSource& part : parts) {
    if (part.format == WeightFormat::kAffine) group = std::min(group, loaded_group(part.group));
  }
  while (bank_columns != parts.front().columns && bank_columns % group != 0) group /= 2;
  if (group < kRunColumns) {
    fail("{}: in block FP8 or affine form, the CUDA backend needs a stream's width to be a multiple of {}, found {}",
         parts.front().name, kRunColumns, bank_columns);
  }
  return group / (2 * kRunColumns);
}

ScaledLayout common_layout(std::span<const MatrixSource> parts, MatrixLayout layout, int bank_columns) {
  using Codes = ScaledLayout::Codes;
  using Scales = ScaledLayout::Scales;
  const auto all = [&](auto member, auto value) {
    return std::ranges::count(parts, value, member) == std::ssize(parts);
  };
  const uint8_t shift = common_group_shift(parts, bank_columns);
  if (all(&MatrixSource::format, WeightFormat::kBlockFp8)) {
    const bool halves_share = layout.kind != MatrixLayout::Kind::kHcUp &&
                              std::ranges::all_of(parts, [](const MatrixSource& part) { return part.rows % 8 == 0; });
    return {Codes::kE4m3, Scales::kFloat, 8, shift, static_cast<uint8_t>(halves_share ? 2 : 8)};
  }
  if (!all(&MatrixSource::format, WeightFormat::kAffine)) return {Codes::kBf16, Scales::kTwoFloats, 16, shift};
  const auto with_biases = std::ranges::count(parts, AffinePacking::kMlx, &MatrixSource::packing);
  const Scales scales = with_biases != 0 && with_biases != std::ssize(parts) ? Scales::kTwoFloats
                        : all(&MatrixSource::scale_type, ScaleType::kBf16)   ? Scales::kBf16Pair
                        : all(&MatrixSource::scale_type, ScaleType::kF16)    ? Scales::kF16Pair
                                                                             : Scales::kTwoFloats;
  const int bits = std::ranges::max_element(parts, {}, &MatrixSource::bits)->bits;
  ScaledLayout chosen{Codes::kUnsigned, scales, static_cast<uint8_t>(bits), shift};
  chosen.has_zero_points = with_biases == 0 && scales != Scales::kTwoFloats;
  return chosen;
}

// Enough slices to give every multiprocessor several warps when there is one row; a round reads several experts.
// Changing this rule changes the bits of every product.
void choose_slices(Packed& packed, bool experts) {
  const int wanted = experts ? 128 : 768;
  const int length = ceil_div(packed.columns, kUnitColumns);
  int slices = 1;
  while (slices < kMostSlices && packed.tiles * slices < wanted && length >= 8 * slices) slices *= 2;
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
  return packed_format(a) != Format::kScaled || (a.format == b.format && a.bits == b.bits && a.group == b.group &&
                                                 a.scale_type == b.scale_type && a.packing == b.packing);
}

Packed plan_packing(std::span<const MatrixSource> parts, MatrixLayout layout) {
  const int column_banks = layout.kind == MatrixLayout::Kind::kHcDown ? layout.streams : 1;
  const int rows = total_rows(parts.first(parts.size() / std::max(layout.experts, 1)));
  Packed packed;
  packed.banks = std::max(layout.experts, column_banks);
  packed.tiles = ceil_div(packed_rows(layout, rows), kTileRows);
  packed.columns = parts.front().columns / column_banks;
  const Format format = common_format(parts, packed.columns);
  packed.set_format(format, format == Format::kScaled ? common_layout(parts, layout, packed.columns) : ScaledLayout{});
  packed.units = ceil_div(packed.columns, packed.unit_columns());
  choose_slices(packed, layout.experts > 0);
  return packed;
}

}  // namespace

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
