// A kernel starts while earlier ones still run. What it reads before its wait is checked here against what those write.
#pragma once

#include <string_view>
#include <vector>

#include "base/error.h"
#include "ops/batch.h"
#include "ops/tensor.h"

namespace lockstep::cuda {

// An array that is only ever named by its start, such as one in scratch, needs no count.
struct Region {
  Region() = default;
  template <typename T>
  Region(const T* first, size_t count = 1)
      : begin(reinterpret_cast<uintptr_t>(first)), end(first == nullptr ? 0 : begin + count * sizeof(T)) {}
  Region(RowsView rows) : Region(rows.data, rows.count == 0 ? 0 : rows.row(rows.count - 1) - rows.data + rows.width) {}
  // A layer's part of some segments' slots and logs. Only the device knows where those are, so the segments stand in.
  Region(const Batch& batch, LayerBytes layer) : Region(batch.segments, batch.segment_count) {
    space = batch.memory.slots + layer.slot;
  }

  [[nodiscard]] bool meets(const Region& other) const {
    return space == other.space && begin < other.end && other.begin < end;
  }

  uintptr_t begin = 0;
  uintptr_t end = 0;
  const void* space = nullptr;
};

// Weights and the page table are left out: no kernel runs beside the loads and copies that write them.
struct Footprint {
  Region early_reads[4] = {};  // before its wait
  Region writes[8] = {};       // but not those that are in memory before it releases the next kernel
  // The next kernel may start before this one's wait has ended, and so beside all that this one started beside.
  bool releases_early = false;
};

class RunningKernels {
 public:
  // Throws if the kernel could read something too soon. `name` must outlive this.
  void start(std::string_view name, const Footprint& footprint) {
    for (const Region& read : footprint.early_reads) {
      for (const auto& [writer, written] : writes_) {
        if (read.meets(written)) fail("{} reads before its wait what {} may still be writing", name, writer);
      }
    }
    if (!footprint.releases_early) writes_.clear();
    for (const Region& written : footprint.writes) {
      if (written.begin < written.end) writes_.emplace_back(name, written);
    }
  }

  // What is queued next starts only when all of them have ended.
  void end_all() { writes_.clear(); }

 private:
  std::vector<std::pair<std::string_view, Region>> writes_;
};

}  // namespace lockstep::cuda
