#include "engine/cache/snapshot_policy.h"

#include <algorithm>
#include <bit>

namespace lockstep {
namespace {

constexpr int kLeastSharedTokens = 32;  // a shorter prefix is read faster than it is waited for or kept
constexpr int kFirstBoundaries = 1;     // a new chat shares the system prompt
constexpr int kLastBoundaries = 3;      // an edit or the next turn shares all but the last messages

// Snapshots at intervals take at most half as much memory as the pages between them.
int mark_interval(const LayerBytes& bytes) {
  const size_t tokens = 2 * bytes.slot * kPageTokens / std::max<size_t>(bytes.page, 1);
  return static_cast<int>(std::bit_ceil(std::clamp<size_t>(tokens, 512, 8192)));
}

void add_mark(Seat& seat, int length) {
  const auto place = std::ranges::lower_bound(seat.marks, length);
  if (length > seat.position && (place == seat.marks.end() || *place != length)) seat.marks.insert(place, length);
}

}  // namespace

SnapshotPolicy::SnapshotPolicy(PromptCache& cache, const LayerBytes& bytes)
    : cache_(cache), interval_(mark_interval(bytes)) {}

void SnapshotPolicy::place_marks(Sequence& sequence, int branch) {
  Seat& seat = sequence.seat;
  const int last = sequence.size() - 1;
  add_mark(seat, last);
  if (!cache_.recurrent()) return;
  if (branch >= seat.position + kLeastSharedTokens) add_mark(seat, branch);
  for (int length = interval_; length < last - interval_ / 8; length += interval_) {
    add_mark(seat, length);
  }
  const std::vector<int>& boundaries = sequence.request.boundaries;
  for (int index = 0; index < std::ssize(boundaries); ++index) {
    const int length = boundaries[index];
    if (length <= 0 || length > last) continue;
    if (index >= kFirstBoundaries && index < std::ssize(boundaries) - kLastBoundaries) continue;
    add_mark(seat, length);
    if (length < seat.position) cache_.has(*sequence.key, length);  // a chat in use keeps its boundaries fresh
  }
}

bool SnapshotPolicy::waits_for_another(const Sequence& sequence, std::span<const SequencePtr> seated, int cached,
                                       int limit) {
  Sequence* leader = nullptr;
  int longest = cached;
  for (const SequencePtr& other : seated) {
    if (!other->key || other->failed() || other->paused_since) continue;
    const Seat& seat = other->seat;
    const int common = std::min({sequence.key->likely_common(*other->key), limit, other->key->size() - 1});
    if (other->ended && common > cached && common >= seat.position) return true;
    const bool same_prompt = common == sequence.size() - 1 && common == other->key->size() - 1;
    if (other->ended || common <= std::max(longest, seat.position) || !cache_.can_keep(common)) continue;
    if (common < cached + kLeastSharedTokens && !same_prompt) continue;
    leader = other.get();
    longest = common;
  }
  if (leader == nullptr) return false;
  Seat& seat = leader->seat;
  const int least = std::max(longest - kLeastSharedTokens / 2, cached + 1);
  const auto after = std::ranges::upper_bound(seat.marks, longest);
  const int mark = after != seat.marks.begin() && *std::prev(after) >= least ? *std::prev(after) : longest;
  add_mark(seat, mark);
  seat.awaited = seat.awaited > seat.position ? std::min(seat.awaited, mark) : mark;
  return true;
}

// Where slots are few, the longest prefixes get them.
std::vector<Snapshot> SnapshotPolicy::take_snapshots(Sequence& sequence, int end) {
  std::vector<int>& marks = sequence.seat.marks;
  std::vector<Snapshot> snapshots;
  const auto beyond = std::ranges::upper_bound(marks, end);
  for (auto mark = std::make_reverse_iterator(beyond); mark != marks.rend(); ++mark) {
    if (!cache_.can_keep(*mark) || cache_.has(*sequence.key, *mark)) continue;
    const int slot = cache_.recurrent() ? cache_.take_slot() : kNone;
    if (slot != kNone || !cache_.recurrent()) snapshots.insert(snapshots.begin(), {*mark, slot});
  }
  marks.erase(marks.begin(), beyond);
  return snapshots;
}

}  // namespace lockstep
