// The tables that say which rows of a pass are whose. They live in the backend's memory, so that a captured round
// can be replayed with other lanes, positions and kept counts.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/numbers.h"

namespace lockstep {

inline constexpr int kPageTokens = 64;
inline constexpr int kNone = -1;

// One lane's consecutive rows. Segments may be empty: padding, or a lane that only applies its pending rows.
//
// A recurrent op starts from the state in `slot` (from zeros when position == pending_rows, so slots need no
// clearing), applies the pending rows from the log, then its own rows. It writes the state back after the first
// `committed_rows` of those, and logs the inputs of the rest, which the next pass applies as far as they were kept.
struct Segment {
  int32_t lane = 0;  // row of the page table
  int32_t slot = 0;  // of the recurrent state
  int32_t first_row = 0;
  int32_t rows = 0;
  int32_t position = 0;        // of the first row
  int32_t committed_rows = 0;  // all of a prompt chunk; the first row of a window
  int32_t log_row = 0;         // where row `committed_rows` is logged
  int32_t pending_rows = 0;
  int32_t pending_log_row = 0;  // never in the part of the log that this pass writes
};

// From a row's position to where the rotation sees it. Only pictures make these other than zero.
struct Shift {
  int32_t lag = 0;   // its time is its position less this
  int16_t down = 0;  // its row and its column are its time plus these
  int16_t across = 0;
};

// Of the rotated pairs under each of these, every third turns by the row (from pair 1) or the column (from pair 2).
struct SpatialPairs {
  int32_t rows = 0;
  int32_t columns = 0;

  [[nodiscard]] LOCKSTEP_HOST_DEVICE int place(int pair, int position, Shift shift) const {
    const int further = pair % 3 == 1 && pair < rows ? shift.down : pair % 3 == 2 && pair < columns ? shift.across : 0;
    return position - shift.lag + further;
  }
};

struct RowInfo {
  int32_t segment = kNone;  // kNone: a dead row. It touches no cache or expert, and its outputs are arbitrary
  int32_t position = 0;
  Token token = 0;
  Token next_token = 0;           // the MTP layer's input; `accept` fills it in for rows that draw
  int32_t snapshot_slot = kNone;  // a committed row: the state after it is also written to this slot
  int32_t picture_row = kNone;    // that stands in for its token's embedding
  int32_t adapter = kNone;
  Shift shift;
  Shift block_shift;  // of the first row in its block of the indexer
};

// Each lane's state slots, log rows and pages hold every layer's part, at offsets that the model hands out.
struct LaneMemory {
  std::byte* slots = nullptr;
  size_t slot_bytes = 0;
  std::byte* log = nullptr;
  size_t log_row_bytes = 0;
  std::byte* pages = nullptr;
  size_t page_bytes = 0;
  const int32_t* page_table = nullptr;  // [lanes][pages_per_lane]; position p is in entry p / kPageTokens
  int32_t pages_per_lane = 0;

  [[nodiscard]] LOCKSTEP_HOST_DEVICE std::byte* page_of(int lane, int position) const {
    return pages + page_table[int64_t{lane} * pages_per_lane + position / kPageTokens] * page_bytes;
  }
};

struct Batch {
  RowInfo* rows = nullptr;
  Segment* segments = nullptr;  // in the order of their rows
  int32_t row_count = 0;        // padding included
  int32_t segment_count = 0;    // the same
  LaneMemory memory;
  bool adapts = false;        // rows may name adapters
  bool notes_routes = false;  // the experts that rows choose are written to their pages
};

// The room that one layer needs, or where its part starts. All are multiples of 256 bytes.
struct LayerBytes {
  size_t slot = 0;
  size_t log_row = 0;
  size_t page = 0;
};

}  // namespace lockstep
