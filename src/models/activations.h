#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "ops/backend.h"

namespace lockstep {

// Owns a model's activations.
class ActivationMemory {
 public:
  RowsView rows(Backend& ops, int count, int width) {
    const int stride = round_up(width, kRowAlignment);
    return {values<Bf16>(ops, static_cast<size_t>(count) * stride), count, width, stride};
  }

  template <typename T>
  T* values(Backend& ops, size_t count) {
    size_bytes_ += count * sizeof(T);
    return buffers_.emplace_back(ops.allocate(count * sizeof(T))).template data<T>();
  }

  [[nodiscard]] size_t size_bytes() const { return size_bytes_; }

 private:
  std::vector<Buffer> buffers_;
  size_t size_bytes_ = 0;
};

// Rows that live only inside one block, and so can take any width up to the widest that was asked for.
class BlockScratch {
 public:
  void fit(int width) { widest_ = std::max(widest_, width); }
  void reserve(Backend& ops, ActivationMemory& memory, int rows) {
    data_ = memory.rows(ops, rows, stride(widest_)).data;
  }
  [[nodiscard]] RowsView view(int count, int width) const { return {data_, count, width, stride(width)}; }

 private:
  // Every row starts a 128-byte line.
  static int stride(int width) { return round_up(width, 64); }

  Bf16* data_ = nullptr;
  int widest_ = 0;
};

}  // namespace lockstep
