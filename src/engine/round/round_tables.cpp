#include "engine/round/round_tables.h"

#include <algorithm>
#include <bit>

#include "models/picture_places.h"

namespace lockstep {
namespace {

template <typename T>
size_t table_bytes(size_t count) {
  return round_up<size_t>(count * sizeof(T), 128);
}

template <typename T>
T* take_table(std::byte*& next, size_t count) {
  T* table = reinterpret_cast<T*>(next);
  next += table_bytes<T>(count);
  return table;
}

}  // namespace

// The steps follow the matrix kernels' tiles.
int row_bucket(int rows) {
  if (rows <= 8 || rows > kMostRecordedRows) return rows;
  if (rows <= 32) return round_up(rows, 8);
  return round_up(rows, rows <= 256 ? 16 : 32);
}

int segment_bucket(int segments, int lanes) {
  return std::min(static_cast<int>(std::bit_ceil(static_cast<unsigned>(segments))), lanes);
}

std::vector<PassShape> recorded_shapes(int rows, int lanes) {
  std::vector<PassShape> shapes;
  for (int bucket = 1; bucket <= std::min(rows, kMostRecordedRows); bucket = row_bucket(bucket + 1)) {
    for (int segments = 0; segments < std::min(bucket, lanes);) {
      segments = segment_bucket(segments + 1, lanes);
      shapes.push_back({bucket, segments, bucket});
    }
  }
  return shapes;
}

InputTables::InputTables(std::byte* block, const PassShape& shape)
    : rules(take_table<LaneRule>(block, shape.segments)),
      segments(take_table<Segment>(block, shape.segments)),
      rows(take_table<RowInfo>(block, shape.rows)),
      draws(take_table<Draw>(block, shape.draws)),
      adjustments(take_table<Adjustment>(block, 0)) {}

size_t InputTables::size_bytes(const PassShape& shape, size_t adjustments) {
  return table_bytes<LaneRule>(shape.segments) + table_bytes<Segment>(shape.segments) +
         table_bytes<RowInfo>(shape.rows) + table_bytes<Draw>(shape.draws) + table_bytes<Adjustment>(adjustments);
}

OutputTables::OutputTables(std::byte* block, const PassShape& shape)
    : results(take_table<LaneResult>(block, shape.segments)),
      drawn(take_table<Drawn>(block, shape.draws)),
      top(take_table<Drawn>(block, 0)) {}

size_t OutputTables::size_bytes(const PassShape& shape, bool with_top) {
  return table_bytes<LaneResult>(shape.segments) + table_bytes<Drawn>(shape.draws) +
         table_bytes<Drawn>(with_top ? shape.draws * kMaxTopLogprobs : 0);
}

TableWriter::TableWriter(std::byte* block, const PassShape& shape, int first_log_row, int index_block)
    : tables_(block, shape), shape_(shape), next_log_row_(first_log_row), index_block_(index_block) {}

void TableWriter::add(const LaneWork& work, int& log_row) {
  tables_.segments[segments_] = {.lane = work.lane,
                                 .slot = work.slot,
                                 .first_row = rows_,
                                 .rows = work.rows,
                                 .position = work.position(),
                                 .committed_rows = work.rows - work.draft_count(),
                                 .log_row = next_log_row_,
                                 .pending_rows = work.pending_rows,
                                 .pending_log_row = work.pending_rows > 0 ? log_row : 0};
  tables_.rules[segments_] = {.settings = work.settings,
                              .first_adjustment = adjustments_,
                              .adjustments = static_cast<int>(work.adjustments.size()),
                              .first_draw = draws_ + work.scored_rows,
                              .draws = work.window(),
                              .max_drafts = work.max_drafts,
                              .confidence = work.confidence,
                              .logprobs_mode = work.logprobs_mode};
  std::ranges::copy(work.adjustments, tables_.adjustments + adjustments_);
  add_rows(work);
  if (!work.pictures.empty()) place_pictures(work);
  add_draws(work);
  log_row = next_log_row_;
  next_log_row_ += work.draft_count();
  adjustments_ += static_cast<int>(work.adjustments.size());
  rows_ += work.rows;
  ++segments_;
}

void TableWriter::add_rows(const LaneWork& work) {
  RowInfo* rows = tables_.rows + rows_;
  const SegmentTokens tokens = work.segment(rows_);
  for (int row = 0; row < work.rows; ++row) {
    const int position = work.position() + row;
    const Token next = row + 1 < work.rows ? tokens[position + 1] : work.next_token;
    rows[row] = {.segment = segments_,
                 .position = position,
                 .token = tokens[position],
                 .next_token = next,
                 .adapter = work.adapter};
  }
  for (const Snapshot& snapshot : work.snapshots) {
    rows[snapshot.length - 1 - work.position()].snapshot_slot = snapshot.slot;
  }
}

void TableWriter::place_pictures(const LaneWork& work) {
  const std::span rows(tables_.rows + rows_, work.rows);
  PicturePlaces places(work.pictures);
  PicturePlaces block_places(work.pictures);
  for (RowInfo& row : rows) {
    row.shift = places.shift_at(row.position);
    row.block_shift = block_places.shift_at(row.position - row.position % index_block_);
  }
  const int first = work.position();
  const std::span<const PlacedPicture> met = pictures_from(work.pictures, first);
  for (size_t index = 0; index < work.shelf_rows.size(); ++index) {
    const PlacedPicture& placed = met[index];
    for (int position = std::max(placed.first, first); position < std::min(placed.end(), first + work.rows); ++position)
      rows[position - first].picture_row = work.shelf_rows[index] + position - placed.first;
  }
}

void TableWriter::add_draws(const LaneWork& work) {
  const auto add_draw = [&](int row) -> Draw& {
    return tables_.draws[draws_++] = {.segment = segments_,
                                      .position = work.position() + row + 1,
                                      .row = rows_ + row,
                                      .top_logprobs = work.top_logprobs};
  };
  for (int row = 0; row < work.scored_rows; ++row) add_draw(row).forced = tables_.rows[rows_ + row].next_token;
  for (int index = 0; index < work.window(); ++index) {
    Draw& draw = add_draw(work.rows - work.window() + index);
    draw.drafts_before = index;
    if (work.masked) draw.mask = masks_++;
  }
}

size_t TableWriter::finish() {
  std::fill(tables_.rules + segments_, tables_.rules + shape_.segments, LaneRule{});
  std::fill(tables_.segments + segments_, tables_.segments + shape_.segments, Segment{.first_row = rows_});
  std::fill(tables_.rows + rows_, tables_.rows + shape_.rows, RowInfo{});
  std::fill(tables_.draws + draws_, tables_.draws + shape_.draws, Draw{});
  return InputTables::size_bytes(shape_, adjustments_);
}

}  // namespace lockstep
