#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "ops/backend.h"

namespace lockstep {

// Owns a model's activations.
class ActivationMemory {
 public:
  RowsView rows(Allocator& allocator, int count, int width) {
    const int stride = round_up(width, kRowAlignment);
    return {values<Bf16>(allocator, static_cast<size_t>(count) * stride), count, width, stride};
  }

  template <typename T>
  T* values(Allocator& allocator, size_t count) {
    return buffers_.emplace_back(allocator.allocate(count * sizeof(T))).template data<T>();
  }

 private:
  std::vector<Buffer> buffers_;
};

// Rows that live only inside one block, and so can take any width up to the widest that was asked for.
class BlockScratch {
 public:
  void fit(int width) { widest_ = std::max(widest_, width); }
  void reserve(Allocator& allocator, ActivationMemory& memory, int rows) {
    if (widest_ > 0) data_ = memory.rows(allocator, rows, stride(widest_)).data;
  }
  [[nodiscard]] RowsView view(int count, int width) const { return {data_, count, width, stride(width)}; }

 private:
  // Every row starts a 128-byte line.
  static int stride(int width) { return round_up(width, 64); }

  Bf16* data_ = nullptr;
  int widest_ = 0;
};

}  // namespace lockstep
