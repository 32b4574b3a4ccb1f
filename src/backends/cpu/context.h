#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "backends/cpu/host.h"
#include "backends/cpu/thread_pool.h"
#include "base/restoring.h"

namespace lockstep {

// A two-dimensional view of scratch memory.
template <typename T>
struct Grid {
  T* data = nullptr;
  int width = 0;

  T* operator[](int row) const { return data + int64_t{row} * width; }
};

// The threads and the scratch memory of the op that is running. An op takes all its scratch first, and then returns
// if the context is only `reserving`. Its nth request is served by the nth block, which grows when it must.
class Context {
 public:
  explicit Context(int threads) : pool(threads) {}

  void begin_op() { taken_ = 0; }

  // Contents are arbitrary.
  template <typename T>
  Grid<T> take(int rows, int width) {
    if (taken_ == blocks_.size()) blocks_.emplace_back();
    Block& block = blocks_[taken_++];
    block.wanted_bytes = std::max(block.wanted_bytes, sizeof(T[1]) * rows * width);
    if (!reserving) block.grow();
    return {block.memory.data<T>(), width};
  }

  RowsView take_rows(int rows, int width) { return {take<Bf16>(rows, width).data, rows, width, width}; }

  // One row a thread, on cache lines of its own.
  template <typename T>
  Grid<T> take_per_thread(int width) {
    return take<T>(pool.threads(), round_up(width, 64));
  }

  size_t reserve_scratch(const std::function<void()>& largest, RunKind kind) {
    const Restoring only_counts(reserving, true);
    largest();
    size_t total = 0;
    for (Block& block : blocks_) {
      total += block.wanted_bytes;
      if (kind == RunKind::kReal) block.grow();
      block.wanted_bytes = block.memory.size_bytes();
    }
    return total;
  }

  ThreadPool pool;
  bool reserving = false;

 private:
  struct Block {
    Buffer memory;
    size_t wanted_bytes = 0;

    void grow() {
      if (memory.size_bytes() < wanted_bytes) memory = allocate_host(wanted_bytes);
    }
  };

  std::vector<Block> blocks_;
  size_t taken_ = 0;
};

}  // namespace lockstep
