#pragma once

#include <span>
#include <vector>

#include "backends/cpu/host.h"
#include "backends/cpu/thread_pool.h"
#include "backends/cpu/weights/panel.h"
#include "backends/cpu/weights/trellis_part.h"
#include "ops/weights.h"

namespace lockstep {

// Codes and scales keep their stored form, rearranged into panels. Each part starts a new panel, and the parts lie one
// under the other whatever op the matrix serves.
class CpuMatrix final : public Matrix {
 public:
  static MatrixPtr load(ThreadPool& pool, WeightArena& arena, std::span<const MatrixSource> parts, int experts);
  static size_t bytes_for(std::span<const MatrixSource> parts);
  static const CpuMatrix& of(const Matrix& matrix) { return static_cast<const CpuMatrix&>(matrix); }

  // Makes room for `parts`, and reads only their shapes, formats and global scales.
  CpuMatrix(WeightArena& arena, std::span<const MatrixSource> parts, int experts);

  [[nodiscard]] size_t size_bytes() const override { return size_bytes_; }
  [[nodiscard]] bool has_biases() const { return has_biases_; }
  [[nodiscard]] std::span<const Panel> panels(int expert) const;
  [[nodiscard]] std::span<const TrellisPart> trellises(int expert) const;  // the parts that have no panels

  [[nodiscard]] MatrixPtr zeros_like(WeightArena& arena, int rows) const;
  void copy_row(int row, const CpuMatrix& from, int from_row);
  void read_row(int row, Bf16* out) const;

 private:
  [[nodiscard]] const Panel& panel_of(int row) const;

  std::shared_ptr<std::byte> storage_;
  size_t size_bytes_ = 0;
  bool has_biases_ = false;
  std::vector<Panel> panels_;
  std::vector<TrellisPart> trellises_;
  std::vector<int> part_starts_;  // the first panel of each part, then the count of all
  int parts_per_expert_;
};

}  // namespace lockstep
