#include "backends/cpu/weights/matrix.h"

#include <algorithm>
#include <optional>

#include "backends/cpu/weights/formats.h"
#include "backends/cpu/weights/integer_rows.h"
#include "backends/cpu/weights/strips.h"
#include "base/error.h"

namespace lockstep {
namespace {

// Checks the parts against each other.
int rows_of_one_expert(std::span<const MatrixSource> parts, int experts) {
  if (parts.empty() || parts.size() % experts != 0)
    fail("cannot share {} parts among {} experts", parts.size(), experts);
  const size_t per_expert = parts.size() / experts;
  int rows = 0;
  for (size_t index = 0; index < parts.size(); ++index) {
    const MatrixSource& part = parts[index];
    if (part.columns != parts[0].columns || part.rows != parts[index % per_expert].rows) {
      fail("{}: expected the shape [{}, {}], found [{}, {}]", part.name, parts[index % per_expert].rows,
           parts[0].columns, part.rows, part.columns);
    }
    if (index < per_expert) rows += part.rows;
  }
  return rows;
}

// One row of a panel.
class PanelRow {
 public:
  PanelRow(const Panel& panel, int row)
      : layout_(panel.layout),
        data_(panel.data),
        row_(row),
        chunk_bytes_(layout_.chunk_bytes()),
        chunk_scale_bytes_(layout_.chunk_scale_bytes()) {}

  // Calls visit(index, word) for each word of the stored row.
  template <typename Visit>
  void for_each_word(const Visit& visit) const {
    const int words = layout_.words();
    const int chunk_words = layout_.chunk_words();
    std::byte* chunk = data_ + chunk_scale_bytes_;
    for (int first = 0; first < words; first += chunk_words, chunk += chunk_bytes_) {
      uint32_t* word = reinterpret_cast<uint32_t*>(chunk) + row_;
      for (int index = first; index < std::min(first + chunk_words, words); ++index, word += kPanelRows) {
        visit(index, *word);
      }
    }
  }

  // Plane 1 holds the biases.
  [[nodiscard]] std::byte* scale(int group, int plane = 0) const {
    const int column = group * layout_.group;
    const int slot = column % kChunkColumns / layout_.group * layout_.planes() + plane;
    return data_ + column / kChunkColumns * chunk_bytes_ + (slot * kPanelRows + row_) * layout_.scale_bytes;
  }

  [[nodiscard]] std::vector<uint32_t> words() const {
    std::vector<uint32_t> words(layout_.words());
    for_each_word([&](int index, uint32_t word) { words[index] = word; });
    return words;
  }

  // `scale_of(group, plane)` points at what to store.
  template <typename ScaleOf>
  void write(const std::vector<uint32_t>& words, const ScaleOf& scale_of) const {
    for_each_word([&](int index, uint32_t& word) { word = words[index]; });
    for (int plane = 0; plane < layout_.planes(); ++plane) {
      for (int group = 0; group < layout_.groups(); ++group) {
        memcpy(scale(group, plane), scale_of(group, plane), layout_.scale_bytes);
      }
    }
  }

 private:
  PanelLayout layout_;
  std::byte* data_;
  int row_;
  int64_t chunk_bytes_;
  int chunk_scale_bytes_;
};

// Makes every weight zero. A one-byte scale of zeros would be subnormal, and slow.
void clear_panel(const Panel& panel) {
  const size_t size_bytes = panel.layout.size_bytes();
  memset(panel.data, 0, size_bytes);
  if (panel.layout.scale_bytes != 1) return;
  for (size_t at = 0; at < size_bytes; at += panel.layout.chunk_bytes()) {
    memset(panel.data + at, 0x38, panel.layout.chunk_scale_bytes());
  }
}

// Whether one of the four E4M3 codes is NaN: all ones but for the sign.
bool holds_e4m3_nan(uint32_t word) { return (((word & 0x7F7F7F7FU) + 0x01010101U) & 0x80808080U) != 0; }

void fill_panel(const Panel& panel, const MatrixSource& source, int first_source_row) {
  const PanelLayout& layout = panel.layout;
  clear_panel(panel);
  const size_t groups = layout.groups();
  std::vector<uint32_t> words(layout.words());
  std::vector<uint8_t> scales(groups * layout.planes() * layout.scale_bytes);
  const auto scale_of = [&](int group, int plane) { return &scales[(plane * groups + group) * layout.scale_bytes]; };
  const bool e4m3 = layout.format == WeightFormat::kMxfp8 || layout.format == WeightFormat::kBlockFp8;
  std::optional<IntegerRows> integers;
  if (layout.has_zero_points) integers.emplace(source, first_source_row, panel.rows);
  for (int row = 0; row < panel.rows; ++row) {
    const int stored_row = source.row_order.stored(first_source_row + row);
    if (layout.has_strips()) {
      fill_strips(panel, row, read_row_blocks(source, stored_row).data());
      continue;
    }
    if (integers) {
      integers->read(row, words.data(), scales.data());
    } else if (source.block != BlockType::kPlain) {
      read_fp4_blocks(source, stored_row, words.data(), scales.data());
    } else {
      read_row_words(source, stored_row, words.data());
      read_row_scales(source, stored_row, scales.data());
    }
    // The vector decoder knows no NaN code, so the group's scale carries it: all ones is NaN in every type.
    for (int at = 0; e4m3 && at < std::ssize(words); ++at) {
      if (holds_e4m3_nan(words[at])) memset(scale_of(4 * at / layout.group, 0), 0xFF, layout.scale_bytes);
    }
    PanelRow(panel, row).write(words, scale_of);
  }
}

void patch_scales(const Panel* panels, const MatrixSource& source) {
  std::vector<uint32_t> exceptions(source.scale_exceptions.size_bytes / sizeof(uint32_t));
  read_source(source.scale_exceptions, 0, exceptions.size() * sizeof(uint32_t), exceptions.data());
  const int per_row = panel_layout(source).groups();
  for (const uint32_t exception : exceptions) {
    const auto index = static_cast<int>(exception & 0xFFFFFFU);
    if (index / per_row >= source.stored_rows())
      fail("{}: the scale exception at {} is past the matrix", source.name, index);
    const int row = index / per_row - source.rows_before;
    if (row < 0 || row >= source.rows) continue;
    *PanelRow(panels[row / kPanelRows], row % kPanelRows).scale(index % per_row) =
        static_cast<std::byte>(exception >> 24);
  }
}

}  // namespace

size_t CpuMatrix::bytes_for(std::span<const MatrixSource> parts) {
  size_t size_bytes = 0;
  for (const MatrixSource& part : parts) {
    size_bytes += part.format == WeightFormat::kTrellis
                      ? TrellisPart::of(part).size_bytes()
                      : ceil_div(part.rows, kPanelRows) * panel_layout(part).size_bytes();
  }
  return size_bytes;
}

CpuMatrix::CpuMatrix(WeightArena& arena, std::span<const MatrixSource> parts, int experts)
    : Matrix(rows_of_one_expert(parts, experts), parts.empty() ? 0 : parts[0].columns),
      size_bytes_(bytes_for(parts)),
      parts_per_expert_(static_cast<int>(parts.size()) / experts) {
  for (const MatrixSource& part : parts)
    has_biases_ |= part.format == WeightFormat::kAffine || part.format == WeightFormat::kBlocks;
  storage_ = arena.allocate(size_bytes_);
  std::byte* next = storage_.get();
  int first_row = 0;
  for (const MatrixSource& part : parts) {
    part_starts_.push_back(static_cast<int>(panels_.size()));
    const PanelLayout layout = panel_layout(part);
    const bool is_trellis = part.format == WeightFormat::kTrellis;
    if (is_trellis) {
      trellises_.push_back({part.trellis, next, first_row, part.rows, part.columns});
      next += trellises_.back().size_bytes();
    }
    for (int row = 0; !is_trellis && row < part.rows; row += kPanelRows, next += layout.size_bytes()) {
      panels_.push_back({layout, next, part.global_scale, first_row + row, std::min(kPanelRows, part.rows - row)});
    }
    first_row += part.rows;
    if (first_row == outputs()) first_row = 0;
  }
  part_starts_.push_back(static_cast<int>(panels_.size()));
}

MatrixPtr CpuMatrix::load(ThreadPool& pool, WeightArena& arena, std::span<const MatrixSource> parts, int experts) {
  auto matrix = std::make_unique<CpuMatrix>(arena, parts, std::max(experts, 1));
  const std::vector<int>& starts = matrix->part_starts_;
  pool.run(starts.back(), int64_t{kPanelRows} * matrix->inputs(), [&](int panel, int /*thread*/) {
    const auto part = std::upper_bound(starts.begin(), starts.end(), panel) - starts.begin() - 1;
    fill_panel(matrix->panels_[panel], parts[part], parts[part].rows_before + (panel - starts[part]) * kPanelRows);
  });
  const TrellisPart* trellis = matrix->trellises_.data();
  for (size_t part = 0; part < parts.size(); ++part) {
    if (parts[part].format == WeightFormat::kTrellis) {
      pool.run(trellis->runs(), int64_t{16} * matrix->inputs(),
               [&](int run, int /*thread*/) { trellis->fill_run(parts[part], run); });
      ++trellis;
    }
    if (parts[part].compressed_scales) patch_scales(&matrix->panels_[starts[part]], parts[part]);
  }
  return matrix;
}

std::span<const Panel> CpuMatrix::panels(int expert) const {
  const int first_part = expert * parts_per_expert_;
  return {panels_.data() + part_starts_[first_part], panels_.data() + part_starts_[first_part + parts_per_expert_]};
}

std::span<const TrellisPart> CpuMatrix::trellises(int expert) const {
  const size_t each = trellises_.size() * parts_per_expert_ / (part_starts_.size() - 1);
  return std::span(trellises_).subspan(expert * each, each);
}

const Panel& CpuMatrix::panel_of(int row) const {
  if (row < 0 || row >= outputs()) fail("expected a row of a matrix of {} rows, found {}", outputs(), row);
  const std::span<const Panel> all = panels(0);
  return *std::partition_point(all.begin(), all.end(),
                               [&](const Panel& panel) { return panel.first_row + panel.rows <= row; });
}

MatrixPtr CpuMatrix::zeros_like(WeightArena& arena, int rows) const {
  if (!trellises_.empty()) return nullptr;
  if (part_starts_.size() != 2) fail("a subset needs a matrix of one part, found {}", part_starts_.size() - 1);
  const PanelLayout& layout = panels_[0].layout;
  const MatrixSource shape{.name = "subset",
                           .format = layout.format,
                           .rows = rows,
                           .columns = inputs(),
                           .global_scale = panels_[0].global_scale,
                           .scale_type = layout.scale_type,
                           .bits = layout.code_bits,
                           .group = layout.group,
                           .packing = layout.has_zero_points ? AffinePacking::kCompressedTensors : AffinePacking::kMlx,
                           .block = layout.block};
  auto matrix = std::make_unique<CpuMatrix>(arena, std::span(&shape, 1), 1);
  for (const Panel& panel : matrix->panels_) clear_panel(panel);
  return matrix;
}

void CpuMatrix::copy_row(int row, const CpuMatrix& from, int from_row) {
  const Panel& to = panel_of(row);
  const Panel& panel = from.panel_of(from_row);
  if (panel.layout.has_strips()) return copy_strips(to, row - to.first_row, panel, from_row - panel.first_row);
  const PanelRow source(panel, from_row - panel.first_row);
  PanelRow(to, row - to.first_row).write(source.words(), [&](int group, int plane) {
    return source.scale(group, plane);
  });
}

void CpuMatrix::read_row(int row, Bf16* out) const {
  const Panel& panel = panel_of(row);
  const PanelLayout& layout = panel.layout;
  if (layout.has_strips()) return read_strips(panel, row - panel.first_row, out);
  const PanelRow source(panel, row - panel.first_row);
  std::vector<uint32_t> words = source.words();
  words.push_back(0);
  for (int first = 0; first < inputs(); first += layout.group) {
    const std::byte* scale = source.scale(first / layout.group);
    const std::byte* bias = source.scale(first / layout.group, layout.planes() - 1);
    for (int column = first; column < std::min(first + layout.group, inputs()); ++column) {
      const int bit = column * layout.code_bits;
      const auto code = static_cast<uint32_t>((words[bit / 32] | uint64_t{words[bit / 32 + 1]} << 32) >> (bit % 32));
      out[column] = to_bf16(weight_of(layout, code, scale, bias) * panel.global_scale);
    }
  }
}

}  // namespace lockstep
