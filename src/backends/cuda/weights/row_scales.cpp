#include "backends/cuda/weights/row_scales.h"

#include <algorithm>

#include "checkpoint/tensors.h"

namespace lockstep::cuda {
namespace {

float makeup_of(const Packed& packed) {
  const bool has_integers = packed.has_group_scales() && packed.layout.has_integers();
  return packed.format == Format::kNvfp4 ? kNvfp4Makeup : has_integers ? kIntegerMakeup : 1;
}

}  // namespace

void plan_row_scales(Band& band, std::span<const MatrixSource> parts, MatrixLayout layout) {
  band.packed.scale = parts.front().global_scale * makeup_of(band.packed);
  const bool by_row = std::ranges::any_of(parts, has_row_scales);
  const auto is_as_first = [&](const MatrixSource& part) { return part.global_scale == parts.front().global_scale; };
  if (!by_row && std::ranges::all_of(parts, is_as_first)) return;
  band.packed.tiles_share_scales = !by_row && layout.kind != MatrixLayout::Kind::kHcDown;
  outline_row_scales(band);
}

void outline_row_scales(Band& band) {
  static constexpr float kNeverRead = 0;
  band.packed.scales = &kNeverRead;
  band.scales = Buffer(nullptr, row_scale_count(band.packed) * sizeof(float), {});
}

size_t row_scale_count(const Packed& packed) {
  return size_t{kTileRows} * packed.banks * (packed.tiles_share_scales ? 1 : packed.tiles);
}

std::vector<float> gather_row_scales(const Packed& packed, std::span<const MatrixSource> parts,
                                     std::span<const Placement> placements) {
  std::vector<float> scales(row_scale_count(packed));
  const size_t bank_scales = scales.size() / packed.banks;
  const float makeup = makeup_of(packed);
  for (size_t i = 0; i < parts.size(); ++i) {
    const MatrixSource& part = parts[i];
    std::vector<std::byte> stored(has_row_scales(part) ? part.scales.size_bytes : 0);
    if (!stored.empty()) read_bytes(part.scales, 0, stored);
    const int rows = packed.tiles_share_scales ? std::min(part.rows, kTileRows) : part.rows;
    for (int row = 0; row < rows; ++row) {
      const float scale =
          stored.empty() ? part.global_scale : scale_at(stored.data(), part.scale_type, part.rows_before + row);
      scales[placements[i].bank * bank_scales + placements[i].packed_row(row, part.rows) % bank_scales] =
          scale * makeup;
    }
  }
  return scales;
}

}  // namespace lockstep::cuda
