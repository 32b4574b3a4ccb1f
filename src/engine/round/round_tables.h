// What the host says about a pass, and how that is laid out for the device.
#pragma once

#include <span>
#include <vector>

#include "media/picture.h"
#include "models/segment_tokens.h"
#include "ops/sampling.h"

namespace lockstep {

struct Snapshot {
  int length = 0;  // the state after this many tokens
  int slot = 0;
};

// One lane's part in a round: a prompt chunk, a window, or no rows, to apply its pending ones.
struct LaneWork {
  int lane = 0;
  int slot = 0;
  std::span<const Token> tokens;  // from position 0 through the last committed row
  std::span<const Token> drafts;  // the rows after those, which are logged and not committed
  int rows = 0;                   // the drafts too
  int pending_rows = 0;           // of the drafts that this lane had in the round before, how many were kept
  Token next_token = 0;           // in a prompt, the one after the last row
  int scored_rows = 0;            // the first rows, which report the token that follows them
  bool draws = false;             // at the last committed row and at each draft
  std::vector<Snapshot> snapshots;
  std::span<const PlacedPicture> pictures;  // all of the sequence's
  std::vector<int> shelf_rows;              // where each one starts that these rows meet

  SamplingSettings settings;
  std::span<const Adjustment> adjustments;
  bool masked = false;
  bool logprobs = true;
  int top_logprobs = 0;
  LogprobsMode logprobs_mode = LogprobsMode::kRaw;
  int adapter = kNone;
  bool notes_routes = false;

  bool absorbs = false;  // the MTP layer must write these rows to its pages
  int max_drafts = 0;    // for the MTP layer to make; its rows reach max_drafts - 1 positions past the last
  float confidence = 0;

  [[nodiscard]] int draft_count() const { return static_cast<int>(drafts.size()); }
  [[nodiscard]] int position() const { return static_cast<int>(tokens.size()) + draft_count() - rows; }
  [[nodiscard]] int window() const { return draws ? draft_count() + 1 : 0; }
  [[nodiscard]] bool needs_all_logits() const {
    return scored_rows > 0 || (draws && (logprobs || top_logprobs > 0 || deciding_ranks(settings) == 0));
  }
  [[nodiscard]] SegmentTokens segment(int first_row) const { return {tokens, first_row, rows, drafts}; }
};

// The sizes of a pass, padding included. They decide every pointer and size that its ops get.
struct PassShape {
  int rows = 0;
  int segments = 0;
  int draws = 0;          // equal to `rows` when each row is its own draw, and none need be gathered
  bool screened = false;  // its logits come through lm_head's screen
  bool adapts = false;
  bool notes_routes = false;
  bool rescores = false;
};

// Passes of up to this many rows are padded to a few sizes, so that each can be recorded once.
inline constexpr int kMostRecordedRows = 384;
int row_bucket(int rows);
int segment_bucket(int segments, int lanes);
std::vector<PassShape> recorded_shapes(int rows, int lanes);

// Views of the one block that goes up, in host or device memory. Adjustments come last, so that only those in use move.
struct InputTables {
  InputTables(std::byte* block, const PassShape& shape);
  static size_t size_bytes(const PassShape& shape, size_t adjustments);

  LaneRule* rules;
  Segment* segments;
  RowInfo* rows;
  Draw* draws;
  Adjustment* adjustments;
};

// The same for the one block that comes down.
struct OutputTables {
  OutputTables(std::byte* block, const PassShape& shape);
  static size_t size_bytes(const PassShape& shape, bool with_top);

  LaneResult* results;
  Drawn* drawn;
  Drawn* top;
};

// Fills a pass's tables, one lane after another.
class TableWriter {
 public:
  TableWriter(std::byte* block, const PassShape& shape, int first_log_row, int index_block);

  // `log_row` says where the lane's last drafts were logged, and becomes where these are.
  void add(const LaneWork& work, int& log_row);
  // Pads the tables, and returns the bytes in use.
  size_t finish();

  [[nodiscard]] int rows() const { return rows_; }
  [[nodiscard]] int masks() const { return masks_; }

 private:
  void add_rows(const LaneWork& work);
  void place_pictures(const LaneWork& work);
  void add_draws(const LaneWork& work);

  InputTables tables_;
  PassShape shape_;
  int next_log_row_;
  int index_block_;
  int segments_ = 0;
  int rows_ = 0;
  int draws_ = 0;
  int masks_ = 0;
  int adjustments_ = 0;
};

}  // namespace lockstep
