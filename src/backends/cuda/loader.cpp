#include "backends/cuda/loader.h"

#include <algorithm>

#include "backends/cuda/probes.h"
#include "base/error.h"

namespace lockstep::cuda {
namespace {

using Kind = MatrixLayout::Kind;

constexpr size_t kKeptStagingBytes = size_t{64} << 20;

Format packed_format(const MatrixSource& part) {
  if (part.format == WeightFormat::kNvfp4) return Format::kNvfp4;
  return part.format == WeightFormat::kMxfp8 ? Format::kMxfp8 : Format::kBf16;
}

bool alike(const MatrixSource& a, const MatrixSource& b) {
  return packed_format(a) == packed_format(b) && a.global_scale == b.global_scale;
}

// Parts whose rows are interleaved need one format. Where they differ that is bf16, which holds the others exactly.
Format common_format(std::span<const MatrixSource> parts, int columns) {
  const Format first = packed_format(parts.front());
  const bool same = std::ranges::all_of(parts, [&](const MatrixSource& part) { return packed_format(part) == first; });
  const bool whole_groups = first == Format::kBf16 || columns % (kUnitColumns / row_scale_bytes(first)) == 0;
  return same && whole_groups ? first : Format::kBf16;
}

// Enough slices to give every multiprocessor several warps when there is one row; a round reads several experts.
// Changing this rule changes the bits of every product.
void choose_slices(Packed& packed, bool experts) {
  const int wanted = experts ? 128 : 768;
  int slices = 1;
  while (slices < kMostSlices && packed.tiles * slices < wanted && packed.units >= 8 * slices) slices *= 2;
  packed.slice_units = ceil_div(packed.units, slices);
  packed.slices = ceil_div(packed.units, packed.slice_units);
}

int packed_rows(const MatrixLayout& layout, int rows) {
  if (layout.kind == Kind::kGated) return 2 * round_up(rows / 2, 8);
  return layout.kind == Kind::kHcUp ? rows / layout.streams * padded_streams(layout.streams) : rows;
}

int total_rows(std::span<const MatrixSource> parts) {
  int rows = 0;
  for (const MatrixSource& part : parts) rows += part.rows;
  return rows;
}

void allocate_zeros(Context& context, Band& band) {
  band.data = allocate_device(band.packed.bank_bytes() * band.packed.banks);
  band.packed.data = band.data.data();
  check(cudaMemsetAsync(band.packed.data, 0, band.data.size_bytes(), context.stream()), "clearing a matrix");
}

void load_row_scales(Context& context, Band& band, std::span<const MatrixSource> parts,
                     std::span<const Placement> placements) {
  Packed& packed = band.packed;
  const float makeup = packed.format == Format::kNvfp4 ? kNvfp4Makeup : 1;
  packed.scale = parts.front().global_scale * makeup;
  if (std::ranges::all_of(parts,
                          [&](const MatrixSource& part) { return part.global_scale == parts[0].global_scale; })) {
    return;
  }
  packed.tiles_share_scales = placements.front().layout.kind != Kind::kHcDown;
  std::vector<float> scales(static_cast<size_t>(packed.tiles_share_scales ? packed.banks : packed.tiles) * kTileRows);
  for (size_t i = 0; i < parts.size(); ++i) {
    const int rows = packed.tiles_share_scales ? std::min(parts[i].rows, kTileRows) : parts[i].rows;
    for (int row = 0; row < rows; ++row) {
      const int packed_row = placements[i].packed_row(row, parts[i].rows);
      const int index =
          packed.tiles_share_scales ? placements[i].bank * kTileRows + packed_row % kTileRows : packed_row;
      scales[index] = parts[i].global_scale * makeup;
    }
  }
  band.scales = allocate_device(scales.size() * sizeof(float));
  packed.scales = band.scales.data<float>();
  check(cudaMemcpyAsync(band.scales.data(), scales.data(), band.scales.size_bytes(), cudaMemcpyHostToDevice,
                        context.stream()),
        "uploading scales");
}

}  // namespace

Loader::Loader(Context& context) : context_(context), unfit_(allocate_device(sizeof(int32_t))) {}

StoredPart Loader::stage(const MatrixSource& part) {
  const auto room = [](size_t size_bytes) { return round_up<size_t>(size_bytes, 256); };
  const size_t expanded_bytes = part.compressed_scales ? static_cast<size_t>(part.rows) * part.columns / 16 : 0;
  const size_t needed = room(part.codes.size_bytes) + room(part.scales.size_bytes) +
                        room(part.scale_exceptions.size_bytes) + expanded_bytes;
  if (needed > staging_.size_bytes()) {
    check(cudaStreamSynchronize(context_.stream()), "packing weights");
    staging_ = {};
    staging_ = allocate_device(std::max(needed, kKeptStagingBytes));
  }
  std::byte* next = staging_.data();
  const auto bring = [&](const ByteSource& source) {
    std::byte* at = std::exchange(next, next + room(source.size_bytes));
    if (source.recipe) {
      fill_from_recipe(context_, *source.recipe, at, source.size_bytes);
    } else if (source.size_bytes > 0) {
      check(cudaMemcpyAsync(at, source.mapped, source.size_bytes, cudaMemcpyHostToDevice, context_.stream()),
            part.name);
    }
    return reinterpret_cast<const uint8_t*>(at);
  };
  StoredPart stored{bring(part.codes), bring(part.scales), part.format, part.rows, part.columns};
  if (part.compressed_scales) {
    const auto* exceptions = reinterpret_cast<const uint32_t*>(bring(part.scale_exceptions));
    auto* expanded = reinterpret_cast<uint8_t*>(next);
    expand_scales(context_, stored.scales, exceptions, static_cast<int>(part.scale_exceptions.size_bytes / 4), expanded,
                  part.rows, part.columns / 16);
    stored.scales = expanded;
  }
  return stored;
}

Band Loader::load_band(std::span<const MatrixSource> parts, MatrixLayout layout) {
  const size_t parts_per_bank = parts.size() / std::max(layout.experts, 1);
  const int column_banks = layout.kind == Kind::kHcDown ? layout.streams : 1;
  Band band{.rows = total_rows(parts.first(parts_per_bank))};
  Packed& packed = band.packed;
  packed.banks = std::max(layout.experts, column_banks);
  packed.tiles = ceil_div(packed_rows(layout, band.rows), kTileRows);
  packed.columns = parts.front().columns / column_banks;
  packed.units = ceil_div(packed.columns, kUnitColumns);
  packed.format = common_format(parts, packed.columns);
  choose_slices(packed, layout.experts > 0);
  allocate_zeros(context_, band);

  check(cudaMemsetAsync(unfit_.data(), 0, sizeof(int32_t), context_.stream()), "packing weights");
  std::vector<Placement> placements;
  for (size_t i = 0; i < parts.size(); ++i) {
    const size_t place = i % parts_per_bank;
    const int first_row =
        layout.kind == Kind::kGated ? 8 * static_cast<int>(place) : total_rows(parts.subspan(i - place, place));
    placements.push_back({layout, static_cast<int>(i / parts_per_bank), first_row});
    repack(context_, stage(parts[i]), packed, placements.back(), unfit_.data<int32_t>());
  }
  load_row_scales(context_, band, parts, placements);

  int32_t unfit = 0;
  check(cudaMemcpyAsync(&unfit, unfit_.data(), sizeof unfit, cudaMemcpyDeviceToHost, context_.stream()),
        "packing weights");
  check(cudaStreamSynchronize(context_.stream()), parts.front().name);
  if (staging_.size_bytes() > kKeptStagingBytes) staging_ = {};
  if (unfit != 0) {
    fail("{}{}: expected MXFP8 weights with no NaN and with scales up to 2^7", parts.front().name,
         parts.size() > 1 ? " or a matrix joined to it" : "");
  }
  return band;
}

MatrixPtr Loader::load(std::span<const MatrixSource> parts, MatrixLayout layout) {
  const size_t parts_per_bank = parts.size() / std::max(layout.experts, 1);
  if (parts_per_bank == 0) fail("load: a matrix needs at least one part");
  if (layout.streams > 8) fail("{}: the CUDA backend takes up to 8 streams, found {}", parts[0].name, layout.streams);
  if (layout.experts > 0 && layout.kind == Kind::kStacked && parts_per_bank > 1) {
    fail("{}: expected one part for each expert, found {}", parts[0].name, parts_per_bank);
  }
  auto matrix = std::make_unique<PackedMatrix>(total_rows(parts.first(parts_per_bank)), parts.front().columns);
  const bool banded = layout.kind == Kind::kStacked && layout.experts == 0;
  for (size_t first = 0; first < parts.size();) {
    size_t end = first + 1;
    while (end < parts.size() && (!banded || alike(parts[end], parts[first]))) ++end;
    matrix->bands.push_back(load_band(parts.subspan(first, end - first), layout));
    matrix->bands.back().first_row = total_rows(parts.first(first));
    first = end;
  }
  return matrix;
}

MatrixPtr make_subset(Context& context, const Matrix& full, int rows, Fidelity fidelity) {
  if (bands_of(full).size() != 1 || packed_of(full).scales != nullptr) fail("a subset needs a matrix of one part");
  auto subset = std::make_unique<PackedMatrix>(rows, full.columns());
  Band& band = subset->bands.emplace_back(Band{.packed = packed_of(full), .rows = rows});
  band.packed.tiles = ceil_div(rows, kTileRows);
  if (fidelity == Fidelity::kCoarse && band.packed.format == Format::kBf16) band.packed.format = Format::kMxfp8;
  allocate_zeros(context, band);
  return subset;
}

void fill_subset(Context& context, Matrix& subset, const Matrix& full, int first, const int32_t* rows, int count) {
  if (first < 0 || first + count > subset.rows()) {
    fail("fill_subset: rows {} to {} are not among its {}", first, first + count, subset.rows());
  }
  copy_packed_rows(context, packed_of(subset), packed_of(full), first, rows, count);
  mark_end(context);  // a product reads its weights while the kernel before it still runs
}

}  // namespace lockstep::cuda
