#include "backends/cpu/matrix.h"

#include <algorithm>

#include "backends/cpu/formats.h"
#include "backends/cpu/host.h"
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
    const int group = row_layout(part.format, part.columns).group_columns * (part.compressed_scales ? 2 : 1);
    if (group > 0 && part.columns % group != 0) {
      fail("{}: expected a multiple of {} columns, found {}", part.name, group, part.columns);
    }
    if (index < per_expert) rows += part.rows;
  }
  return rows;
}

size_t panel_bytes(const RowLayout& layout) {
  return round_up<size_t>((layout.words * sizeof(uint32_t) + layout.scales) * kPanelRows, 64);
}

// Rows that no source fills get a scale that is a normal number in both formats.
void clear_panel(const Panel& panel, const RowLayout& layout) {
  std::fill_n(panel.words, layout.words * kPanelRows, 0);
  std::fill_n(panel.scales, layout.scales * kPanelRows, 0x38);
}

// Whether one of the four E4M3 codes is NaN: all ones but for the sign.
bool holds_e4m3_nan(uint32_t word) { return (((word & 0x7F7F7F7FU) + 0x01010101U) & 0x80808080U) != 0; }

void fill_panel(const Panel& panel, const MatrixSource& source, int first_source_row) {
  const RowLayout layout = row_layout(source.format, source.columns);
  if (panel.rows < kPanelRows) clear_panel(panel, layout);
  std::vector<uint32_t> words(layout.words);
  std::vector<uint8_t> scales(layout.scales);
  for (int row = 0; row < panel.rows; ++row) {
    read_row_words(source, first_source_row + row, words.data());
    read_row_scales(source, first_source_row + row, scales.data());
    for (int at = 0; at < layout.words; ++at) {
      panel.words[at * kPanelRows + row] = words[at];
      // The vector decoder knows no NaN code, so the group's scale carries it.
      if (source.format == WeightFormat::kMxfp8 && holds_e4m3_nan(words[at])) scales[at / 8] = 0xFF;
    }
    for (int at = 0; at < layout.scales; ++at) panel.scales[at * kPanelRows + row] = scales[at];
  }
}

void patch_scales(const Panel* panels, const MatrixSource& source) {
  std::vector<uint32_t> exceptions(source.scale_exceptions.size_bytes / sizeof(uint32_t));
  read_source(source.scale_exceptions, 0, exceptions.size() * sizeof(uint32_t), exceptions.data());
  const int per_row = row_layout(source.format, source.columns).scales;
  for (const uint32_t exception : exceptions) {
    const auto index = static_cast<int>(exception & 0xFFFFFFU);
    const int row = index / per_row;
    if (row >= source.rows) fail("{}: the scale exception at {} is past the matrix", source.name, index);
    panels[row / kPanelRows].scales[index % per_row * kPanelRows + row % kPanelRows] = exception >> 24;
  }
}

}  // namespace

CpuMatrix::CpuMatrix(std::span<const MatrixSource> parts, int experts)
    : Matrix(rows_of_one_expert(parts, experts), parts.empty() ? 0 : parts[0].columns),
      parts_per_expert_(static_cast<int>(parts.size()) / experts) {
  size_t total_bytes = 0;
  for (const MatrixSource& part : parts) {
    total_bytes += ceil_div(part.rows, kPanelRows) * panel_bytes(row_layout(part.format, columns()));
  }
  storage_ = allocate_host_weights(total_bytes);
  auto* next = storage_.data<uint8_t>();
  int first_row = 0;
  for (const MatrixSource& part : parts) {
    part_starts_.push_back(static_cast<int>(panels_.size()));
    const RowLayout layout = row_layout(part.format, columns());
    for (int row = 0; row < part.rows; row += kPanelRows, next += panel_bytes(layout)) {
      panels_.push_back({layout.scales > 0 ? part.format : WeightFormat::kBf16, reinterpret_cast<uint32_t*>(next),
                         next + sizeof(uint32_t) * layout.words * kPanelRows, part.global_scale, first_row + row,
                         std::min(kPanelRows, part.rows - row)});
    }
    first_row += part.rows;
    if (first_row == rows()) first_row = 0;
  }
  part_starts_.push_back(static_cast<int>(panels_.size()));
}

MatrixPtr CpuMatrix::load(ThreadPool& pool, std::span<const MatrixSource> parts, int experts) {
  auto matrix = std::make_unique<CpuMatrix>(parts, std::max(experts, 1));
  const std::vector<int>& starts = matrix->part_starts_;
  pool.run(starts.back(), int64_t{kPanelRows} * matrix->columns(), [&](int panel, int /*thread*/) {
    const auto part = std::upper_bound(starts.begin(), starts.end(), panel) - starts.begin() - 1;
    fill_panel(matrix->panels_[panel], parts[part], (panel - starts[part]) * kPanelRows);
  });
  for (size_t part = 0; part < parts.size(); ++part) {
    if (parts[part].compressed_scales) patch_scales(&matrix->panels_[starts[part]], parts[part]);
  }
  return matrix;
}

std::span<const Panel> CpuMatrix::panels(int expert) const {
  const int first_part = expert * parts_per_expert_;
  return {panels_.data() + part_starts_[first_part], panels_.data() + part_starts_[first_part + parts_per_expert_]};
}

const Panel& CpuMatrix::panel_of(int row) const {
  if (row < 0 || row >= rows()) fail("expected a row of a matrix of {} rows, found {}", rows(), row);
  const std::span<const Panel> all = panels(0);
  return *std::partition_point(all.begin(), all.end(),
                               [&](const Panel& panel) { return panel.first_row + panel.rows <= row; });
}

MatrixPtr CpuMatrix::zeros_like(int rows) const {
  if (part_starts_.size() != 2) fail("a subset needs a matrix of one part, found {}", part_starts_.size() - 1);
  MatrixSource shape{"subset", panels_[0].format, rows, columns()};
  shape.global_scale = panels_[0].global_scale;
  auto matrix = std::make_unique<CpuMatrix>(std::span(&shape, 1), 1);
  for (const Panel& panel : matrix->panels_) clear_panel(panel, row_layout(shape.format, columns()));
  return matrix;
}

void CpuMatrix::copy_row(int row, const CpuMatrix& from, int from_row) {
  const Panel& to = panel_of(row);
  const Panel& source = from.panel_of(from_row);
  const RowLayout layout = row_layout(to.format, columns());
  row -= to.first_row;
  from_row -= source.first_row;
  for (int at = 0; at < layout.words * kPanelRows; at += kPanelRows) to.words[at + row] = source.words[at + from_row];
  for (int at = 0; at < layout.scales * kPanelRows; at += kPanelRows)
    to.scales[at + row] = source.scales[at + from_row];
}

void CpuMatrix::read_row(int row, Bf16* out) const {
  const Panel& panel = panel_of(row);
  const RowLayout layout = row_layout(panel.format, columns());
  row -= panel.first_row;
  for (int column = 0; column < columns(); ++column) {
    const int bit = column * layout.code_bits;
    const uint32_t code = panel.words[bit / 32 * kPanelRows + row] >> (bit % 32);
    float value = float_from_bits(code << 16);
    if (layout.scales > 0) {
      const auto byte = static_cast<uint8_t>(code);
      value = (panel.format == WeightFormat::kNvfp4 ? e2m1_to_float(byte) : e4m3_to_float(byte)) *
              scale_table(panel.format)[panel.scales[column / layout.group_columns * kPanelRows + row]];
    }
    out[column] = to_bf16(value * panel.global_scale);
  }
}

}  // namespace lockstep
