#include "engine/seating.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

namespace lockstep {
namespace {

constexpr int kLeastSharedTokens = 32;  // a shorter prefix is read faster than it is waited for or kept
constexpr int kFirstBoundaries = 1;     // a new chat shares the system prompt
constexpr int kLastBoundaries = 3;      // an edit or the next turn shares all but the last messages
constexpr int kMostPassedOver = 16;
constexpr int kQueueWindow = 256;  // requests looked at for one admission
constexpr double kLongPauseSeconds = 1;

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

Seating::Seating(Workspace& workspace)
    : workspace_(workspace),
      pool_(workspace.plan.store.pages),
      cache_(pool_, workspace.model.info().lane_bytes, workspace.plan),
      mark_interval_(mark_interval(workspace.model.info().lane_bytes)),
      free_lanes_(workspace.plan.store.lanes),
      slots_(workspace.plan.store.lanes) {
  std::iota(free_lanes_.rbegin(), free_lanes_.rend(), 0);
  std::iota(slots_.begin(), slots_.end(), 0);
}

void Seating::describe(EngineStats& stats) const {
  stats.waiting = static_cast<int>(queue_.size());
  stats.running = static_cast<int>(std::ranges::count(seated_, false, &Stream::ended));
  stats.pages_used = pool_.pages_of(PageHolder::kLane);
  stats.pages_total = pool_.total();
  stats.cache_bytes = cache_.size_bytes();
  stats.set_aside = set_aside_;
}

void Seating::enqueue(StreamPtr stream) {
  const auto older =
      std::find_if(queue_.rbegin(), queue_.rend(), [&](const auto& one) { return one->id < stream->id; });
  queue_.insert(older.base(), std::move(stream));
  admission_due_ = true;
}

void Seating::retire(std::vector<StreamPtr>& ended) {
  const auto leaves = [&](const StreamPtr& stream) {
    if (!stream->ended) return false;
    if (!std::exchange(stream->told_end, true)) ended.push_back(stream);
    admission_due_ = true;
    if (stream->seat.lane == kNone) return true;
    if (stream->failed()) {
      cache_.forget(stream->id);
    } else if (stream->key && cache_.can_keep(stream->seat.position)) {
      if (stream->key->size() < stream->size()) {
        stream->key = std::make_shared<PrefixKey>(stream->tokens, stream->request.cache_salt);
      }
      if (stream->seat.pending_rows > 0) return false;
      keep_in_cache(*stream);
    }
    unseat(*stream);
    return true;
  };
  queue_.remove_if(leaves);
  std::erase_if(seated_, leaves);
}

void Seating::keep_in_cache(Stream& stream) {
  const Seat& seat = stream.seat;
  // A prompt that was only read is kept up to its last token but one, from where it can be sent again.
  if (seat.position == stream.size() || cache_.has(*stream.key, seat.position)) return;
  int slot = kNone;
  if (cache_.recurrent()) {
    slot = cache_.take_slot();
    if (slot == kNone) return;
    std::swap(slot, slots_[seat.lane]);
  }
  cache_.insert(stream.key, seat.position, slot, seat.pages, stream.id);
}

void Seating::admit() {
  if (queue_.empty()) return;
  // Nothing says when a pause ends or grows long, so the queue is looked at during one and just after it.
  const auto paused = [](const StreamPtr& stream) { return stream->paused_since.has_value(); };
  const bool any_paused = std::ranges::any_of(seated_, paused) || std::ranges::any_of(queue_, paused);
  if (!std::exchange(admission_due_, any_paused) && !any_paused) return;
  Stream* wanting = nullptr;  // the first that lacks pages: smaller ones may pass it, but not for ever
  int looked_at = 0;
  for (auto next = queue_.begin(); next != queue_.end() && !free_lanes_.empty() && looked_at++ < kQueueWindow;) {
    if (wanting != nullptr && wanting->passed_over >= kMostPassedOver) break;
    const Admission admission = try_to_seat(*next);
    if (admission == Admission::kLacksPages && wanting == nullptr) wanting = next->get();
    if (admission == Admission::kSeated && wanting != nullptr) ++wanting->passed_over;
    next = admission == Admission::kSeated ? queue_.erase(next) : std::next(next);
  }
  if ((wanting != nullptr || free_lanes_.empty()) && !std::ranges::all_of(queue_, paused)) set_aside_paused();
}

Seating::Admission Seating::try_to_seat(const StreamPtr& stream) {
  if (stream->paused_since || stream->ended) return Admission::kWaits;
  PromptCache::Match match;
  if (stream->key) {
    const int limit = stream->is_scoring() ? stream->scored : stream->size() - 1;
    match = cache_.find(*stream->key, limit);
    if (waits_for_another(*stream, match.length, limit)) return Admission::kWaits;
  }
  const auto shared = std::ranges::count_if(match.pages.first(match.length / kPageTokens),
                                            [&](int page) { return pool_.in_lane(page); });
  // A page to spare for each stream, or the newcomer would soon be set aside again.
  const auto needed = pages_for(stream->size()) - shared + std::ssize(seated_);
  if (needed > pool_.total() - pool_.pages_of(PageHolder::kLane)) return Admission::kLacksPages;
  seat(stream, match);
  return Admission::kSeated;
}

// Whether a seated stream is about to put a longer prefix of this one in the cache, which it is then asked to do.
bool Seating::waits_for_another(const Stream& stream, int cached, int limit) {
  Stream* leader = nullptr;
  int longest = cached;
  for (const StreamPtr& other : seated_) {
    if (!other->key || other->failed() || other->paused_since) continue;
    const Seat& seat = other->seat;
    const int common = std::min({stream.key->likely_common(*other->key), limit, other->key->size() - 1});
    if (other->ended && common > cached && common >= seat.position) return true;
    const bool same_prompt = common == stream.size() - 1 && common == other->key->size() - 1;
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

void Seating::seat(const StreamPtr& stream, const PromptCache::Match& match) {
  LaneStore& store = workspace_.store;
  Seat& seat = stream->seat;
  seat = {.lane = free_lanes_.back(), .position = match.length};
  free_lanes_.pop_back();
  seated_.insert(std::ranges::upper_bound(seated_, stream->id, {}, &Stream::id), stream);

  if (match.slot != kNone) store.copy_slot(slots_[seat.lane], match.slot);
  const std::span<const int> whole = match.pages.first(match.length / kPageTokens);
  pool_.hold(whole, PageHolder::kLane);
  seat.pages.assign(whole.begin(), whole.end());
  if (whole.size() < match.pages.size()) {
    // Making room may evict the very entry that is resumed. Its page is still intact, since nothing has run.
    const int part_full = match.pages.back();
    cache_.free_a_page();
    seat.pages.push_back(pool_.take());
    store.copy_page(seat.pages.back(), part_full);
  }
  for (int index = 0; index < std::ssize(seat.pages); ++index) store.map_page(seat.lane, index, seat.pages[index]);
  extend(*stream, stream->size());
  if (stream->key) place_marks(*stream, match.seen);

  if (std::exchange(stream->started, true)) return;
  stream->start = now();
  stream->outcome.cached_tokens = seat.position;
  stream->tell([&](Watcher& watcher) { watcher.on_start(seat.position); });
}

void Seating::place_marks(Stream& stream, int branch) {
  Seat& seat = stream.seat;
  const int last = stream.size() - 1;
  add_mark(seat, last);
  if (!cache_.recurrent()) return;
  if (branch >= seat.position + kLeastSharedTokens) add_mark(seat, branch);
  for (int length = mark_interval_; length < last - mark_interval_ / 8; length += mark_interval_) {
    add_mark(seat, length);
  }
  const std::vector<int>& boundaries = stream.request.boundaries;
  for (int index = 0; index < std::ssize(boundaries); ++index) {
    const int length = boundaries[index];
    if (length <= 0 || length > last) continue;
    if (index >= kFirstBoundaries && index < std::ssize(boundaries) - kLastBoundaries) continue;
    add_mark(seat, length);
    if (length < seat.position) cache_.has(*stream.key, length);  // a chat in use keeps its boundaries fresh
  }
}

bool Seating::extend(Stream& stream, int tokens) {
  std::vector<int>& pages = stream.seat.pages;
  while (std::ssize(pages) < pages_for(tokens)) {
    if (!cache_.free_a_page()) return false;
    const auto index = static_cast<int>(pages.size());
    pages.push_back(pool_.take());
    workspace_.store.map_page(stream.seat.lane, index, pages.back());
    // The head reads every prompt row but may skip a reply's, and must not find another stream's leavings there.
    const bool holds_reply = (index + 1) * kPageTokens > stream.size();
    if (holds_reply && workspace_.model.info().has_head) workspace_.store.clear_page(pages.back());
  }
  return true;
}

void Seating::grow(int lookahead) {
  for (size_t index = 0; index < seated_.size();) {
    Stream& stream = *seated_[index];
    if (stream.ended || stream.paused_since || extend(stream, stream.size())) {
      ++index;
      continue;
    }
    const auto idle = std::ranges::find_if(seated_, [](const auto& one) { return one->ended || one->paused_since; });
    set_aside(idle != seated_.end() ? *idle : seated_.back());
    index = 0;
  }
  for (const StreamPtr& stream : seated_) {
    if (stream->ended || stream->paused_since || !stream->request.draft) continue;
    extend(*stream, std::min(stream->size() + lookahead, stream->final_size));
  }
}

void Seating::set_aside_paused() {
  const auto stream = std::ranges::find_if(seated_, [](const StreamPtr& one) {
    return one->paused_since && seconds_since(*one->paused_since) > kLongPauseSeconds;
  });
  if (stream != seated_.end()) set_aside(*stream);
}

// Its tokens are all that it needs: reading them again, from whatever is cached by then, gives the same bits.
void Seating::set_aside(StreamPtr stream) {
  if (stream->key && !stream->ended) {
    stream->key = std::make_shared<PrefixKey>(stream->tokens, stream->request.cache_salt);
    if (stream->seat.pending_rows == 0 && cache_.can_keep(stream->seat.position)) keep_in_cache(*stream);
  }
  if (stream->failed()) cache_.forget(stream->id);
  if (!stream->ended) ++set_aside_;
  unseat(*stream);
  stream->drafts.head.count = stream->drafts.copy.count = 0;
  std::erase(seated_, stream);
  enqueue(std::move(stream));
}

void Seating::unseat(Stream& stream) {
  pool_.release(stream.seat.pages, PageHolder::kLane);
  free_lanes_.push_back(stream.seat.lane);
  stream.seat = {};
}

std::vector<StreamPtr> Seating::abandon() {
  for (const StreamPtr& stream : seated_) unseat(*stream);
  std::vector<StreamPtr> streams = std::exchange(seated_, {});
  streams.insert(streams.end(), queue_.begin(), queue_.end());
  queue_.clear();
  return streams;
}

}  // namespace lockstep
