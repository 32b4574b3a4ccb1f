// One model on several devices. Each device is a rank, and makes some of a product's outputs. No sum is ever split, so
// the number of ranks changes no bit.
#pragma once

#include <algorithm>
#include <cstddef>

#include "ops/tensor.h"

namespace lockstep {

inline constexpr int kMostDevices = 4;

// All that passes between the ranks' devices. Every rank makes the same calls, in the same order.
class Exchange {
 public:
  Exchange() = default;
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  virtual ~Exchange() = default;

  // Queues a copy of each rank's `own` to every rank's `all`, where they lie in the ranks' order. `own` may be
  // this rank's place there.
  virtual void gather(const void* own, void* all, size_t size_bytes) = 0;
  // After a wait: throws an Error if what was gathered cannot be trusted.
  virtual void expect_working() {}
  // For any thread. It ends the gathers that wait for a rank which is gone.
  virtual void abort() {}
  // For any thread. It rises as a long pass goes on.
  [[nodiscard]] virtual uint64_t progress() const { return 0; }
};

struct RankPlace {
  int rank = 0;
  int ranks = 1;
  Exchange* exchange = nullptr;  // null with several ranks: this one runs alone, to be sized or timed
};

// Which rank makes which columns. A row is `tables` runs of `width` columns, and a rank has the same part of each.
// Ranks may have equal parts. All of these are multiples of kRowAlignment.
struct ColumnSplit {
  RankPlace place;
  int tables = 1;
  int width = 0;
  int starts[kMostDevices] = {};
  int counts[kMostDevices] = {};  // the first is the largest

  [[nodiscard]] bool is_split() const { return counts[0] < width; }
  [[nodiscard]] int whole() const { return tables * width; }
  [[nodiscard]] int own() const { return tables * counts[place.rank]; }
  [[nodiscard]] int widest() const { return tables * counts[0]; }

  // The values that each rank sends of `rows`, which are `widest` wide.
  [[nodiscard]] static size_t sent_values(RowsView rows) { return rows.row(rows.count - 1) - rows.data + rows.width; }

  // Where a column of the first row lies in what was gathered. A rank that runs alone repeats its own.
  [[nodiscard]] LOCKSTEP_HOST_DEVICE size_t find(int column, size_t sent) const {
    const int within = column % width;
    int rank = 0;
    while (within >= starts[rank] + counts[rank]) ++rank;
    const int found = column / width * counts[rank] + within - starts[rank];
    return place.exchange != nullptr ? rank * sent + found : found % (tables * counts[place.rank]);
  }
};

}  // namespace lockstep
