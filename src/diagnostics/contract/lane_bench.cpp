#include "diagnostics/contract/lane_bench.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "diagnostics/contract/inputs.h"

namespace lockstep::contract {
namespace {

constexpr int kMostSnapshots = 24;
constexpr int kWrongText = 1000;
constexpr int kLongestChunkedText = 8192;

int pages_needed(const std::vector<int>& text_lengths, int lanes) {
  const int tokens = std::accumulate(text_lengths.begin(), text_lengths.end(), 0);
  return (tokens + std::min(text_lengths[0], kLongestChunkedText)) / kPageTokens + 6 * lanes + 32;
}

}  // namespace

LaneBench::Store::Store(Trial& trial, const char* store_name, int count, size_t start, size_t layer_bytes)
    : name(store_name),
      offset(start),
      used_bytes(layer_bytes),
      part_bytes(start + layer_bytes + 256),
      memory(trial, store_name, part_bytes * (count + 1)),
      next(count) {
  if (layer_bytes % 256 != 0) fail("the layer's part of {} has {} bytes, no multiple of 256", name, layer_bytes);
}

int LaneBench::Store::take(Backend& backend, int copy_of) {
  if (next == 0) fail("the contract has run out of {}", name);
  if (used_bytes > 0) backend.device.copy(part(next) + offset, part(copy_of) + offset, used_bytes);
  return next--;
}

void LaneBench::Store::check_guards(Trial& trial) const {
  const std::vector<uint8_t> bytes = memory.read<uint8_t>();
  for (size_t at = 0; at < bytes.size(); ++at) {
    if (at > part_bytes && at % part_bytes == offset) at += used_bytes;
    if (bytes[at] == 0xFF) continue;
    return trial.breach(Gate::kBounds,
                        "part {} of {} was written at byte {}; the layer has bytes {} to {} of parts from 1",
                        at / part_bytes, name, at % part_bytes, offset, offset + used_bytes);
  }
}

LaneBench::LaneBench(Trial& trial, const LaneOp& op, std::vector<int> text_lengths, int lanes, int most_window_rows)
    : trial_(trial),
      op_(op),
      text_lengths_(std::move(text_lengths)),
      log_half_rows_(most_window_rows),
      slots_(trial, "the slots", lanes + kMostSnapshots + 4, kLayerOffset.slot, op.bytes.slot),
      log_(trial, "the log", 2 * log_half_rows_, kLayerOffset.log_row, op.bytes.log_row),
      pages_(trial, "the pages", pages_needed(text_lengths_, lanes), kLayerOffset.page, op.bytes.page),
      records_(text_lengths_.size()),
      kept_next_slot_(slots_.next),
      kept_next_page_(pages_.next) {}

int LaneBench::start(int text) {
  lanes_.push_back({text, 0, slots_.take(trial_.backend, 0)});
  return static_cast<int>(lanes_.size()) - 1;
}

// Whole pages are shared, and the unfinished one is copied.
int LaneBench::resume(int snapshot) {
  Lane lane = snapshots_.at(snapshot);
  lane.slot = slots_.take(trial_.backend, lane.slot);
  lane.pages.resize(ceil_div(lane.position, kPageTokens));
  if (lane.position % kPageTokens != 0) lane.pages.back() = pages_.take(trial_.backend, lane.pages.back());
  lanes_.push_back(std::move(lane));
  return static_cast<int>(lanes_.size()) - 1;
}

void LaneBench::rewind(int lane) { lanes_[lane].position = std::exchange(lanes_[lane].wanders_from, kNone); }

void LaneBench::keep_snapshots() {
  kept_snapshots_ = snapshots();
  kept_next_slot_ = slots_.next;
  kept_next_page_ = pages_.next;
}

void LaneBench::close_lanes() {
  lanes_.clear();
  snapshots_.resize(kept_snapshots_);
  slots_.next = kept_next_slot_;
  pages_.next = kept_next_page_;
}

void LaneBench::check_guards() {
  trial_.shape = "after all passes";
  for (const Store* store : {&slots_, &log_, &pages_}) store->check_guards(trial_);
}

void LaneBench::fill_input(const Origin& origin, int field, std::span<Bf16> row) const {
  fill_with_noise((uint64_t{2} * origin.text + field) << 32 | static_cast<uint32_t>(origin.position), row);
  if (field == 0 && op_.shape_input) op_.shape_input(origin.position, row);
  if (origin.poison != kNone) poison(origin.poison, row);
}

std::vector<Bf16> LaneBench::input(int text, int position) const {
  std::vector<Bf16> row(op_.in.width + (op_.out.role == Field::Role::kUpdated ? op_.out.width : 0));
  fill_input({text, position, kNone}, 0, std::span(row).first(op_.in.width));
  fill_input({text, position, kNone}, 1, std::span(row).subspan(op_.in.width));
  return row;
}

std::span<const Bf16> LaneBench::recorded(int text, int position) const {
  return std::span(records_[text]).subspan(static_cast<size_t>(position) * op_.out.width, op_.out.width);
}

void LaneBench::add_piece(const Piece& piece, int& log_row, Tables& tables) {
  Lane& lane = lanes_[piece.lane];
  const auto segment = static_cast<int>(tables.segments.size());
  tables.segments.push_back({piece.lane, lane.slot, static_cast<int>(tables.rows.size()), piece.rows, lane.position,
                             piece.committed, log_row, lane.pending_rows, lane.pending_log_row});
  while (std::ssize(lane.pages) * kPageTokens < lane.position + piece.rows) {
    lane.pages.push_back(pages_.take(trial_.backend, 0));
  }
  for (int own = 0; own < piece.rows; ++own) {
    const int position = lane.position + own;
    RowInfo& row = tables.rows.emplace_back(RowInfo{segment, position});
    if (own < piece.kept && lane.wanders_from == kNone) {
      tables.origins.push_back(
          {lane.text, position, lane.poison, lane.poison == kNone && position < text_lengths_[lane.text]});
    } else {
      tables.origins.push_back({kWrongText + lane.text, position, piece.draft_poison});
    }
    if (std::ranges::count(piece.snapshots, own) > 0) {
      row.snapshot_slot = slots_.take(trial_.backend, 0);
      snapshots_.push_back({lane.text, position + 1, row.snapshot_slot, lane.pages});
    }
  }
  lane.position += piece.kept;
  lane.pending_rows = op_.paged ? 0 : piece.kept - piece.committed;
  lane.pending_log_row = log_row;
  log_row += piece.rows - piece.committed;
}

std::vector<int32_t> LaneBench::page_table(int pages_per_lane) const {
  std::vector<int32_t> table(lanes_.size() * pages_per_lane, 0);
  for (size_t lane = 0; lane < lanes_.size(); ++lane)
    std::ranges::copy(lanes_[lane].pages, &table[lane * pages_per_lane]);
  return table;
}

void LaneBench::run(std::vector<Piece> pieces, const PassStyle& style) {
  for (int lane = 0; lane < std::ssize(lanes_); ++lane) {
    if (lanes_[lane].pending_rows > 0 && std::ranges::find(pieces, lane, &Piece::lane) == pieces.end()) {
      pieces.insert(pieces.begin() + std::ssize(pieces) / 2, Piece{lane});
    }
  }
  Tables tables;
  const auto add_dead_rows = [&](size_t count) {
    tables.rows.resize(tables.rows.size() + count);
    tables.origins.resize(tables.rows.size());
  };
  const int first_log_row = 1 + ++passes_ % 2 * log_half_rows_;
  int log_row = first_log_row;
  for (const Piece& piece : pieces) {
    add_piece(piece, log_row, tables);
    if (style.gaps) add_dead_rows(1);
  }
  if (log_row - first_log_row > log_half_rows_) fail("the contract has run out of log rows");
  tables.segments.resize(tables.segments.size() + style.padding, {.first_row = static_cast<int>(tables.rows.size())});
  add_dead_rows(tables.rows.empty() ? std::max(style.padding, 1) : style.padding);

  // The table's width must change no bit either.
  int pages_per_lane = passes_ % 3 == 0 ? 1 : ceil_div(text_lengths_[0], kPageTokens) + 3;
  for (const Lane& lane : lanes_) pages_per_lane = std::max(pages_per_lane, static_cast<int>(lane.pages.size()));
  const auto count = static_cast<int>(tables.rows.size());
  const GuardedBytes rows = guarded(trial_, "the batch's rows", tables.rows);
  const GuardedBytes segments = guarded(trial_, "the batch's segments", tables.segments);
  const GuardedBytes table = guarded(trial_, "the page table", page_table(pages_per_lane));
  const auto make_rows = [&](const Field& field, int index) {
    return GuardedRows(trial_, field, count, passes_ % 4 != 0,
                       [&](int row, std::span<Bf16> values) { fill_input(tables.origins[row], index, values); });
  };
  GuardedRows in = make_rows(op_.in, 0);
  GuardedRows out = make_rows(op_.out, 1);
  const Batch batch{rows.data<RowInfo>(),
                    segments.data<Segment>(),
                    count,
                    static_cast<int>(tables.segments.size()),
                    {slots_.part(0), slots_.part_bytes, log_.part(0), log_.part_bytes, pages_.part(0),
                     pages_.part_bytes, table.data<int32_t>(), pages_per_lane}};
  if (passes_ == 1) {
    expect_misalignment_refused(trial_, op_.in, in.view(),
                                [&](RowsView moved) { op_.launch(batch, moved, out.view()); });
    expect_misalignment_refused(trial_, op_.out, out.view(),
                                [&](RowsView moved) { op_.launch(batch, in.view(), moved); });
  }
  if (op_.tamper) op_.tamper(batch, in.view());
  const auto& launch = style.variant ? op_.variant : op_.launch;
  trial_.launch([&] { launch(batch, in.view(), style.pages_only ? RowsView{} : out.view()); },
                style.gate != Gate::kRepeat);
  for (const GuardedBytes* input : {&rows, &segments, &table}) input->expect_unchanged();
  in.collect();
  out.collect();
  if (!style.pages_only) judge(tables, out, style.gate);
}

void LaneBench::judge(const Tables& tables, const GuardedRows& out, Gate gate) {
  SameBits same(op_.out);
  std::string note;
  for (int row = 0; row < std::ssize(tables.rows); ++row) {
    const Origin& origin = tables.origins[row];
    if (!origin.checked) continue;
    std::vector<Bf16>& record = records_[origin.text];
    if (record.size() == static_cast<size_t>(origin.position) * op_.out.width) {
      record.insert(record.end(), out.row(row).begin(), out.row(row).end());
      trial_.note_bits(std::as_bytes(out.row(row)));
    } else if (same.compare(row, out.row(row), recorded(origin.text, origin.position))) {
      const Segment& segment = tables.segments[tables.rows[row].segment];
      note = fmt::format(
          "; position {}, in a segment of {} rows from {} with {} pending and {} committed; {} rows in {} segments",
          origin.position, segment.rows, segment.position, segment.pending_rows, segment.committed_rows,
          tables.rows.size(), tables.segments.size());
    }
  }
  same.report(trial_, gate, note);
}

}  // namespace lockstep::contract
