#pragma once

#include <vector>

#include "ops/batch.h"
#include "ops/device.h"

namespace lockstep {

inline int pages_for(int tokens) { return ceil_div(tokens, kPageTokens); }

struct StoreSizes {
  int lanes = 0;
  int slots = 0;
  int log_rows = 0;  // of both parts
  int pages = 0;
  int pages_per_lane = 0;
};

// The device memory that outlives a pass: state slots, the log, pages and the page table. It does not know who owns
// what. Its copies are queued, and it must be left alone while a round is under way.
class LaneStore {
 public:
  LaneStore(Device& device, const LayerBytes& bytes, const StoreSizes& sizes);

  [[nodiscard]] const LaneMemory& memory() const { return memory_; }
  [[nodiscard]] const StoreSizes& sizes() const { return sizes_; }

  void map_page(int lane, int index, int page);
  // Uploads the entries that were mapped since the last call.
  void flush_page_table();

  void copy_slot(int to, int from);
  void copy_page(int to, int from);
  void clear_page(int page);

 private:
  struct Change {
    int first = 0;  // entries of the whole table
    int count = 0;
  };

  Device& device_;
  StoreSizes sizes_;
  Buffer slots_;
  Buffer log_;
  Buffer pages_;  // and one more, of zeros
  Buffer page_table_;
  Buffer host_page_table_;
  LaneMemory memory_;
  std::vector<Change> changes_;
};

}  // namespace lockstep
