// Stands in for the engine: keeps lanes' slots, logs and pages, and runs passes over them.
#pragma once

#include <vector>

#include "diagnostics/contract/lane_op.h"

namespace lockstep::contract {

// One lane's rows in a pass.
struct Piece {
  int lane = 0;
  int rows = 0;
  int committed = 0;
  int kept = 0;                // rows past these are drafts that differ from the text
  std::vector<int> snapshots;  // the committed rows after which to take one
  int draft_poison = kNone;
};

inline Piece chunk(int lane, int rows) { return {lane, rows, rows, rows}; }
inline Piece window(int lane, int rows, int kept) { return {lane, rows, 1, kept}; }

struct PassStyle {
  Gate gate = Gate::kInvariance;
  int padding = 0;    // dead rows and empty segments at the end
  bool gaps = false;  // a dead row after each segment
  bool pages_only = false;
  bool variant = false;
};

class LaneBench {
 public:
  LaneBench(Trial& trial, const LaneOp& op, std::vector<int> text_lengths, int lanes, int most_window_rows);

  // Each returns a new lane.
  int start(int text);
  int resume(int snapshot);
  void poison_lane(int lane, int kind) { lanes_[lane].poison = kind; }
  // Makes the lane read what is not its text, until `rewind` takes it back to where it is now.
  void wander(int lane) { lanes_[lane].wanders_from = lanes_[lane].position; }
  void rewind(int lane);

  // Rows of a text that no pass has read yet are recorded, and all others are compared with that record. Lanes that
  // have rows pending and no piece get an empty segment.
  void run(std::vector<Piece> pieces, const PassStyle& style);

  [[nodiscard]] int snapshots() const { return static_cast<int>(snapshots_.size()); }
  // The lanes, pages and snapshots that exist now outlive every later `close_lanes`.
  void keep_snapshots();
  void close_lanes();
  void check_guards();

  [[nodiscard]] std::vector<Bf16> input(int text, int position) const;
  [[nodiscard]] std::span<const Bf16> recorded(int text, int position) const;

 private:
  struct Lane {
    int text = 0;
    int position = 0;
    int slot = 0;
    std::vector<int32_t> pages;
    int pending_rows = 0;
    int pending_log_row = 0;
    int poison = kNone;
    int wanders_from = kNone;
  };
  // What a row of a pass reads.
  struct Origin {
    int text = 0;
    int position = 0;
    int poison = 0;
    bool checked = false;
  };
  struct Tables {
    std::vector<Segment> segments;
    std::vector<RowInfo> rows;
    std::vector<Origin> origins;
  };
  // Equal parts, of which part 0 is never handed out and stays dirt.
  struct Store {
    Store(Trial& trial, const char* name, int count, size_t offset, size_t used_bytes);
    [[nodiscard]] std::byte* part(int index) const { return memory.data() + index * part_bytes; }
    int take(Backend& backend, int copy_of);
    void check_guards(Trial& trial) const;

    const char* name;
    size_t offset;
    size_t used_bytes;
    size_t part_bytes;
    GuardedBytes memory;
    int next;  // counts down, so that a lane's pages are not in rising order
  };

  void add_piece(const Piece& piece, int& log_row, Tables& tables);
  [[nodiscard]] std::vector<int32_t> page_table(int pages_per_lane) const;
  void fill_input(const Origin& origin, int field, std::span<Bf16> row) const;
  void judge(const Tables& tables, const GuardedRows& out, Gate gate);

  Trial& trial_;
  const LaneOp& op_;
  std::vector<int> text_lengths_;
  int log_half_rows_;
  Store slots_;
  Store log_;
  Store pages_;
  std::vector<Lane> lanes_;
  std::vector<Lane> snapshots_;
  std::vector<std::vector<Bf16>> records_;  // one a text
  int passes_ = 0;
  int kept_snapshots_ = 0;
  int kept_next_slot_;
  int kept_next_page_;
};

}  // namespace lockstep::contract
