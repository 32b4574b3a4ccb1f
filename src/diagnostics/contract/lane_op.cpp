#include "diagnostics/contract/lane_op.h"

#include <algorithm>
#include <set>

#include "diagnostics/contract/inputs.h"
#include "diagnostics/contract/lane_bench.h"

namespace lockstep::contract {
namespace {

constexpr int kTexts = 3;
constexpr int kLongestChunk = 4218;
constexpr int kLongestQuickChunk = 70;
constexpr int kChunkRows[] = {1, 2, 3, 64, 65, 8, 9, 16, 17, 32, 33, 56, 57, 128, 129, 256, 257, 511, 512, 513, 1536};

class LaneCheck {
 public:
  LaneCheck(Trial& trial, const LaneOp& op)
      : trial_(trial),
        op_(op),
        most_rows_(std::min(trial.settings.quick ? kLongestQuickChunk : kLongestChunk, trial.settings.max_rows)),
        most_lanes_(std::min(op.most_lanes, most_rows_)),
        long_text_(most_rows_ < kLongestChunk ? std::min(op.longest_text, std::max(2 * most_rows_, 140) + 40)
                                              : op.longest_text),
        short_text_(std::min(long_text_ / 2, 300)),
        bench_(trial, op, {long_text_, short_text_, short_text_}, std::max(most_lanes_, 12) + 2,
               32 * std::max(most_lanes_, 12) + 64) {}

  void check_reference() {
    for (int text = 0; text < kTexts; ++text) read_whole(text);
    bench_.keep_snapshots();
    for (int text = 0; text < 2; ++text) {
      trial_.shape = fmt::format("a prompt of {} rows", length_of(text));
      const Reading reading{length_of(text), positions_to_check(text),
                            [&](int position) { return exactly(to_floats(bench_.input(text, position))); },
                            [&](int position) { return bench_.recorded(text, position); }};
      const std::vector<Approxes> expected = op_.reference(reading);
      for (size_t at = 0; at < reading.positions.size(); ++at) {
        const int position = reading.positions[at];
        expect_within_bounds(trial_, op_.out, fmt::format("at position {}", position), reading.found(position),
                             expected.at(at));
      }
    }
  }

  void check_chunks() {
    bench_.close_lanes();
    const int lane = bench_.start(0);
    int position = 0;
    for (const int rows : kChunkRows) {
      if (rows > most_rows_ || position >= long_text_) continue;
      trial_.shape = fmt::format("a chunk of {} rows", rows);
      bench_.run({chunk(lane, rows)}, {.pages_only = op_.paged && rows == 9});
      position += rows;
    }
  }

  // One lane's windows, from the start and from the last snapshot of the long text.
  void check_windows() {
    for (const bool resumed : {false, true}) {
      bench_.close_lanes();
      const int lane = resumed ? bench_.resume(last_long_snapshot_) : bench_.start(1);
      int round = resumed ? 1 : 0;
      for (const int wanted : {1, 1, 4, 4, 4, 2, 3, 5, 8, 9, 16, 17, 32, 64, 1}) {
        const int rows = std::min(wanted, most_rows_);
        trial_.shape = fmt::format("1 lane, window {} of {} rows", round, rows);
        bench_.run({window(lane, rows, kept_of(rows, round++))}, {.padding = wanted == 3 ? 1 : 0});
      }
    }
  }

  void check_crowds() {
    for (const int lanes : {2, 5, 16, 17, 64}) {
      if (lanes > most_lanes_) continue;
      open_lanes(lanes);
      for (const int longest : {4, 32, 1, 8}) {
        trial_.shape = fmt::format("{} lanes of up to {} rows", lanes, longest);
        std::vector<Piece> pieces = windows(lanes, longest);
        // One lane takes a window of 64 rows; later it sits a pass out, and only applies its pending rows.
        if (longest == 32 && most_rows_ >= 32 * lanes + 32) pieces.back() = window(pieces.back().lane, 64, 64);
        if (longest == 1 && lanes != 16) pieces.erase(std::ranges::find(pieces, 1, &Piece::lane));
        bench_.run(pieces, {.padding = longest == 8 && most_rows_ > 8 * lanes + 3 ? 3 : 0});
      }
    }
  }

  // Prompt chunks beside windows, on lanes with rows pending; then a lane that resumes from each kind of row.
  void check_mixed_passes() {
    const int lanes = std::min(most_lanes_, most_rows_ > 1000 ? 12 : 3);
    const int longest = std::max(1, std::min(most_rows_ / 2, 100));
    open_lanes(lanes);
    trial_.shape = fmt::format("{} lanes with windows and prompt chunks", lanes);
    bench_.run(windows(lanes, 6), {});
    std::vector<Piece> pieces = windows(lanes, 6);
    for (int lane = 1; lane < lanes; ++lane) {
      if (lane % 5 != 0) pieces[lane] = chunk(pieces[lane].lane, longest - dice_.below(std::max(1, longest / 4)));
    }
    const int first_snapshot = bench_.snapshots();
    pieces.front().snapshots = {0};
    pieces.back().snapshots = {pieces.back().committed / 2};
    bench_.run(pieces, {});
    trial_.shape = "lanes resumed from snapshots of a mixed pass";
    for (int snapshot = first_snapshot; snapshot < bench_.snapshots(); ++snapshot) bench_.resume(snapshot);
    bench_.run(windows(lanes + bench_.snapshots() - first_snapshot, 10), {});
    trial_.shape = "a pass that only applies pending rows";
    bench_.run({}, {.padding = 1});
    bench_.run(windows(lanes, 3), {});
  }

  void check_variant() {
    trial_.shape = "3 lanes of the variant";
    open_lanes(3);
    const PassStyle style{.gate = Gate::kReference, .variant = true};
    bench_.run(windows(3, 6), style);
    bench_.run({window(0, 2, 2), chunk(2, std::min(most_rows_ - 4, 90)), window(1, 2, 1)}, style);
    bench_.run(windows(3, 6), style);
  }

  // The head reads kept rows between dead ones, then drafts row by row, and the next round overwrites those.
  void check_mtp_passes() {
    const int lanes = std::min(5, most_lanes_);
    open_lanes(lanes);
    for (int round = 0; round < 2; ++round) {
      trial_.shape = fmt::format("the head's passes of {} lanes, round {}", lanes, round);
      bench_.run(windows(lanes, 6), {.gaps = true});
      for (int lane = 0; lane < lanes; ++lane) bench_.wander(lane);
      for (int step = 0; step < 3; ++step) bench_.run(windows(lanes, 1), {});
      for (int lane = 0; lane < lanes; ++lane) bench_.rewind(lane);
    }
    bench_.run(windows(lanes, 6), {});
  }

  // The poisoned lane also leaves NaN in the scratch for the next run.
  void check_repeat() {
    for (const uint8_t dirt : {0x7F, 0x00, 0xC5, 0x3C, 0xFF}) {
      trial_.shape = fmt::format("over bytes of {:#04x}", dirt);
      trial_.dirt = dirt;
      dice_ = Dice(2);
      open_lanes(2);
      bench_.run({window(0, 1, 1), chunk(1, std::clamp(most_rows_ - 1, 1, 70))}, {.gate = Gate::kRepeat});
      bench_.run(windows(2, 4), {.gate = Gate::kRepeat});
      bench_.poison_lane(0, 0);
      if (dirt > 0x70) bench_.run({chunk(0, std::min(most_rows_, 71))}, {.gate = Gate::kRepeat});
    }
  }

  void check_containment() {
    const int lanes = std::min(7, most_lanes_);
    open_lanes(lanes);
    for (int lane = 1; lane < lanes; lane += 2) bench_.poison_lane(lane, lane / 2);
    for (int round = 0; round < 5; ++round) {
      trial_.shape = fmt::format("{} lanes, every other one NaN, infinite or subnormal{}", lanes,
                                 round > 1 ? ", as are rejected drafts" : "");
      std::vector<Piece> pieces = windows(lanes, round == 1 ? 32 : 6);
      for (Piece& piece : pieces) {
        if (round == 1) piece = chunk(piece.lane, piece.rows);
        if (round > 1) piece.draft_poison = round - 2;
      }
      bench_.run(pieces, {.gate = Gate::kContainment, .padding = 1});
    }
    bench_.check_guards();
  }

 private:
  [[nodiscard]] int length_of(int text) const { return text == 0 ? long_text_ : short_text_; }

  void read_whole(int text) {
    const int length = length_of(text);
    trial_.shape = fmt::format("a prompt of {} rows", length);
    const std::set<int> snapshots = text == 0
                                        ? std::set{63, 64, op_.threshold - 9, length * 3 / 5, length * 15 / 16 - 30}
                                        : std::set{text, 9 + text, 60 + text};
    const int lane = bench_.start(text);
    for (int position = 0; position < length; position += most_rows_) {
      Piece piece = chunk(lane, std::min(most_rows_, length - position));
      for (const int end : snapshots) {
        if (end > position && end <= position + piece.rows) piece.snapshots.push_back(end - position - 1);
      }
      bench_.run({piece}, {});
    }
    if (text == 0) last_long_snapshot_ = bench_.snapshots() - 1;
  }

  std::vector<int> positions_to_check(int text) {
    const int length = length_of(text);
    std::set<int> positions{0, 1, 2, 3, 4, 9, 10, length - 1};
    if (text == 0) {
      for (int at = -2; at < 10; ++at) positions.insert(op_.threshold + at);
      positions.insert({63, 64, 65, 511, 512, 513, kLongestChunk - 1, kLongestChunk});
      for (int at = 0; at < 20; ++at) positions.insert(dice_.below(length));
    }
    return {positions.lower_bound(0), positions.lower_bound(length)};
  }

  // Some start their texts, and the others resume from snapshots.
  void open_lanes(int lanes) {
    bench_.close_lanes();
    for (int lane = 0; lane < lanes; ++lane) {
      if (lane % 4 == 1) {
        bench_.start(lane % kTexts);
      } else {
        bench_.resume(lane % 4 == 0 ? last_long_snapshot_ - lane / 4 % (last_long_snapshot_ + 1)
                                    : dice_.below(bench_.snapshots()));
      }
    }
  }

  // All of the drafts, some of them, or none.
  int kept_of(int rows, int turn) {
    const int choices[] = {rows, 1 + dice_.below(rows), 1};
    return choices[turn % 3];
  }

  // One for each lane, in an order that changes from pass to pass.
  std::vector<Piece> windows(int lanes, int longest) {
    longest = std::clamp(most_rows_ / lanes, 1, longest);
    const int turn = dice_.below(3 * lanes);
    std::vector<Piece> pieces(lanes);
    for (int at = 0; at < lanes; ++at) {
      const int rows = at == 0 ? longest : 1 + dice_.below(longest);
      pieces[at] = window((at + turn) % lanes, rows, kept_of(rows, at + turn));
    }
    return pieces;
  }

  Trial& trial_;
  const LaneOp& op_;
  int most_rows_;
  int most_lanes_;
  int long_text_;
  int short_text_;
  LaneBench bench_;
  int last_long_snapshot_ = 0;
  Dice dice_{1};
};

}  // namespace

void check_lane_op(Trial& trial, const LaneOp& op) {
  LaneCheck check(trial, op);
  check.check_reference();
  if (trial.settings.quick) return check.check_windows();
  check.check_chunks();
  check.check_windows();
  check.check_crowds();
  check.check_mixed_passes();
  if (op.variant) check.check_variant();
  if (op.paged) check.check_mtp_passes();
  check.check_repeat();
  check.check_containment();
}

}  // namespace lockstep::contract
