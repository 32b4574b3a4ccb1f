#include "backends/cpu/weights/strips.h"

#include <algorithm>
#include <array>

#include "checkpoint/blocks/blocks.h"

namespace lockstep {
namespace {

static_assert(kChunkColumns == kStripColumns);

int strip_columns(const Panel& panel, int first) { return std::min(kStripColumns, panel.layout.columns - first); }

// Calls `move(in the panel, in the strip, bytes)` for each piece of the strip from column `first` on.
template <typename Move>
void for_each_piece(const Panel& panel, int row, int first, Strip& strip, const Move& move) {
  const PanelLayout& layout = panel.layout;
  std::byte* chunk = panel.data + ptrdiff_t{first / kStripColumns} * layout.chunk_bytes();
  for (int half = 0; half < layout.form.record_halves(); ++half)
    move(chunk + 2 * (half * kPanelRows + row), &strip.record.halves[half], 2);
  std::byte* codes = chunk + layout.chunk_scale_bytes();
  if (layout.has_grid()) return move(codes + row * layout.form.code_bytes(), strip.codes, layout.form.code_bytes());
  const int words = strip_columns(panel, first) / 32 * layout.form.bits;
  for (int word = 0; word < words; ++word) move(codes + 4 * (word * kPanelRows + row), &strip.codes[word], 4);
}

void put_strip(const Panel& panel, int row, int first, Strip strip) {
  for_each_piece(panel, row, first, strip, [](void* held, const void* own, size_t bytes) { memcpy(held, own, bytes); });
}

Strip get_strip(const Panel& panel, int row, int first) {
  Strip strip;
  for_each_piece(panel, row, first, strip, [](const void* held, void* own, size_t bytes) { memcpy(own, held, bytes); });
  return strip;
}

}  // namespace

void fill_strips(const Panel& panel, int row, const std::byte* blocks) {
  for (int first = 0; first < panel.layout.columns; first += kStripColumns)
    put_strip(panel, row, first, unpack_strip(panel.layout.block, blocks, first, strip_columns(panel, first)));
}

void copy_strips(const Panel& to, int row, const Panel& from, int from_row) {
  for (int first = 0; first < to.layout.columns; first += kStripColumns)
    put_strip(to, row, first, get_strip(from, from_row, first));
}

void read_strips(const Panel& panel, int row, Bf16* out) {
  std::array<float, kStripColumns> values{};
  for (int first = 0; first < panel.layout.columns; first += kStripColumns) {
    const std::span<float> own = std::span(values).first(strip_columns(panel, first));
    decode_strip(panel.layout.form, get_strip(panel, row, first), own);
    std::ranges::transform(own, out + first, [&](float value) { return to_bf16(value * panel.global_scale); });
  }
}

}  // namespace lockstep
