#include "engine/seating.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <utility>

namespace lockstep {
namespace {

constexpr int kMostPassedOver = 16;
constexpr int kQueueWindow = 256;  // requests looked at for one admission
constexpr double kLongPauseSeconds = 1;
constexpr double kUnsavedSeconds = 10;  // while rounds run, an entry is this old before it goes to the folder

int resumable_tokens(const Sequence& sequence) { return sequence.is_scoring() ? sequence.scored : sequence.size() - 1; }

}  // namespace

Seating::Seating(Workspace& workspace, const EngineOptions& options)
    : workspace_(workspace),
      pool_(workspace.plan.store.pages),
      archive_(workspace, options),
      cache_(pool_, workspace.model.info().lane_bytes, workspace.plan,
             std::bind_front(&PrefixArchive::keep, &archive_)),
      snapshots_(cache_, workspace.model.info().lane_bytes),
      free_lanes_(workspace.plan.store.lanes),
      slots_(workspace.plan.store.lanes) {
  std::iota(free_lanes_.rbegin(), free_lanes_.rend(), 0);
  std::iota(slots_.begin(), slots_.end(), 0);
}

void Seating::describe(EngineStats& stats) const {
  stats.waiting = static_cast<int>(queue_.size());
  stats.running = static_cast<int>(std::ranges::count(seated_, false, &Sequence::ended));
  stats.pages_used = pool_.pages_of(PageHolder::kLane);
  stats.pages_total = pool_.total();
  stats.cache_bytes = cache_.size_bytes();
  stats.set_aside += set_aside_;
  archive_.describe(stats);
}

void Seating::enqueue(SequencePtr sequence) {
  const auto older =
      std::find_if(queue_.rbegin(), queue_.rend(), [&](const auto& one) { return one->id < sequence->id; });
  queue_.insert(older.base(), std::move(sequence));
  admission_due_ = true;
}

void Seating::retire(std::vector<SequencePtr>& ended) {
  const auto leaves = [&](const SequencePtr& sequence) {
    if (!sequence->ended) return false;
    if (!std::exchange(sequence->told_end, true)) {
      read_routes(*sequence);
      ended.push_back(sequence);
    }
    admission_due_ = true;
    if (sequence->seat.lane == kNone) return true;
    if (sequence->failed()) {
      cache_.forget(sequence->id);
    } else if (sequence->key && cache_.can_keep(sequence->seat.position)) {
      if (sequence->key->size() < sequence->size()) sequence->renew_key();
      if (sequence->seat.pending_rows > 0) return false;
      keep_in_cache(*sequence);
    }
    unseat(*sequence);
    return true;
  };
  queue_.remove_if(leaves);
  std::erase_if(seated_, leaves);
}

void Seating::read_routes(Sequence& sequence) const {
  if (!sequence.request.notes_routes || sequence.failed()) return;
  const RoutePart& part = workspace_.model.info().routes;
  const LaneMemory& memory = workspace_.store.memory();
  const size_t values = static_cast<size_t>(part.layers) * part.chosen;
  const int positions = std::min(sequence.seat.position, sequence.size() - 1);
  std::vector<uint16_t>& routes = sequence.outcome.routes;
  routes.resize(positions * values);
  for (int first = 0; first < positions; first += kPageTokens) {
    workspace_.device.download(
        &routes[first * values],
        memory.pages + sequence.seat.pages[first / kPageTokens] * memory.page_bytes + part.offset,
        std::min(kPageTokens, positions - first) * values * sizeof(uint16_t));
  }
  workspace_.device.wait();
}

void Seating::abort_all() {
  for (const SequencePtr& sequence : queue_) sequence->end(Finish::kAborted);
  for (const SequencePtr& sequence : seated_) sequence->end(Finish::kAborted);
}

void Seating::keep_in_cache(Sequence& sequence) {
  const Seat& seat = sequence.seat;
  // A prompt that was only read is kept up to its last token but one, from where it can be sent again.
  if (seat.position == sequence.size() || cache_.has(*sequence.key, seat.position)) return;
  int slot = kNone;
  if (cache_.recurrent()) {
    slot = cache_.take_slot();
    if (slot == kNone) return;
    std::swap(slot, slots_[seat.lane]);
  }
  cache_.insert(sequence.key, seat.position, slot, seat.pages, sequence.id);
}

void Seating::admit() {
  if (queue_.empty()) return;
  // Nothing says when a pause ends or grows long, so the queue is looked at during one and just after it.
  const auto paused = [](const SequencePtr& sequence) { return sequence->paused_since.has_value(); };
  const bool any_paused = std::ranges::any_of(seated_, paused) || std::ranges::any_of(queue_, paused);
  if (!std::exchange(admission_due_, any_paused) && !any_paused) return;
  share_lanes();
  Sequence* wanting = nullptr;  // the first that lacks pages: smaller ones may pass it, but not for ever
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

// None while it has to wait for something other than room.
std::optional<Seating::Prospect> Seating::prospect_of(Sequence& sequence) {
  if (sequence.paused_since || sequence.ended) return std::nullopt;
  PromptCache::Match match;
  if (sequence.key) {
    const int limit = resumable_tokens(sequence);
    match = cache_.find(*sequence.key, limit);
    if (snapshots_.waits_for_another(sequence, seated_, match.length, limit)) return std::nullopt;
  }
  const auto shared = std::ranges::count_if(match.pages.first(match.length / kPageTokens),
                                            [&](int page) { return pool_.in_lane(page); });
  // A page to spare for each sequence, or the newcomer would soon be set aside again.
  const auto needed = pages_for(sequence.size()) - shared + std::ssize(seated_);
  return Prospect{match, needed - (pool_.total() - pool_.pages_of(PageHolder::kLane))};
}

Seating::Admission Seating::try_to_seat(const SequencePtr& sequence) {
  const std::optional<Prospect> prospect = prospect_of(*sequence);
  if (!prospect) return Admission::kWaits;
  if (prospect->missing_pages > 0) return Admission::kLacksPages;
  seat(sequence, prospect->match);
  return Admission::kSeated;
}

// The largest family yields to a lone request down to one lane. To another family it yields only while it has more
// than half of them, since replies that run together share their prompt's pages.
void Seating::share_lanes() {
  std::map<uint64_t, std::vector<SequencePtr>> families;
  for (const SequencePtr& sequence : seated_) {
    if (sequence->request.family != 0 && !sequence->ended) families[sequence->request.family].push_back(sequence);
  }
  if (families.empty()) return;
  const auto largest_family = [&] {
    return &std::ranges::max_element(families, {}, [](const auto& entry) { return entry.second.size(); })->second;
  };
  std::vector<SequencePtr>* largest = largest_family();
  // With the lane that it is about to be given, only to lose it again.
  const auto held = [&] {
    const bool is_next = !free_lanes_.empty() && queue_.front()->request.family == largest->front()->request.family;
    return largest->size() + (is_next ? 1 : 0);
  };
  int looked_at = 0;
  for (auto next = queue_.begin(); next != queue_.end() && held() > 1 && looked_at < kQueueWindow;) {
    const uint64_t family = (*next)->request.family;
    const auto own = families.find(family);
    const size_t keeps = 1 + (own != families.end() ? own->second.size() : 0);
    const bool yields = held() > keeps && (family == 0 || 2 * held() > slots_.size());
    if (yields) ++looked_at;
    const std::optional<Prospect> prospect = yields ? prospect_of(**next) : std::nullopt;
    if (!prospect) {
      ++next;
      continue;
    }
    // Those with the least to read again go first.
    std::ranges::stable_sort(*largest, std::ranges::greater(), &Sequence::reply_size);
    if (!make_room(prospect->missing_pages, *largest, keeps) || try_to_seat(*next) != Admission::kSeated) return;
    if (family != 0) families[family].push_back(*next);
    next = queue_.erase(next);
    largest = largest_family();
  }
}

// Sets aside the last of `family` for a lane and those pages, if that can be done while it keeps `keeps`.
bool Seating::make_room(ptrdiff_t missing_pages, std::vector<SequencePtr>& family, size_t keeps) {
  bool has_lane = !free_lanes_.empty();
  if (!has_lane && std::ranges::any_of(seated_, &Sequence::ended)) return false;  // one is a round from free
  size_t staying = family.size();
  for (; !has_lane || missing_pages > 0; has_lane = true) {
    if (staying == keeps) return false;
    const Sequence& leaving = *family[--staying];
    // Its page to spare too, but not its prompt's, which others may hold.
    missing_pages -= 1 + std::ssize(leaving.seat.pages) - leaving.prompt_size / kPageTokens;
  }
  for (; family.size() > staying; family.pop_back()) set_aside(family.back());
  return true;
}

void Seating::seat(const SequencePtr& sequence, const PromptCache::Match& match) {
  LaneStore& store = workspace_.store;
  Seat& seat = sequence->seat;
  seat = {.lane = free_lanes_.back(), .position = match.length, .branch = match.seen};
  free_lanes_.pop_back();
  seated_.insert(std::ranges::upper_bound(seated_, sequence->id, {}, &Sequence::id), sequence);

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
  extend(*sequence, sequence->size());
  if (sequence->key) seat.restoration = archive_.find(*sequence->key, seat.position, resumable_tokens(*sequence));
  seat.restoration ? restore(*sequence) : begin_reading(*sequence);
}

// A prefix that came back is cached again, for the requests that wait to share it.
void Seating::restore(Sequence& sequence) {
  Seat& seat = sequence.seat;
  const int length = seat.restoration->length;
  const PrefixArchive::Progress progress = archive_.restore(*seat.restoration, slots_[seat.lane], seat.pages);
  if (progress == PrefixArchive::Progress::kUnderWay) return;
  seat.restoration =
      progress == PrefixArchive::Progress::kFailed ? archive_.find(*sequence.key, seat.position, length - 1) : nullptr;
  if (seat.restoration) return;
  if (progress == PrefixArchive::Progress::kDone) {
    seat.position = length;
    std::erase_if(seat.marks, [&](int mark) { return mark <= length; });
    const int slot = cache_.recurrent() && cache_.can_keep(length) ? cache_.take_slot() : kNone;
    if (slot != kNone) workspace_.store.copy_slot(slot, slots_[seat.lane]);
    if (slot != kNone || !cache_.recurrent()) cache_.insert(sequence.key, length, slot, seat.pages, sequence.id);
  }
  admission_due_ = true;
  begin_reading(sequence);
}

void Seating::begin_reading(Sequence& sequence) {
  const Seat& seat = sequence.seat;
  if (sequence.key) snapshots_.place_marks(sequence, seat.branch);
  if (std::exchange(sequence.started, true)) return;
  sequence.start = now();
  sequence.outcome.cached_tokens = seat.position;
  sequence.tell([&](Watcher& watcher) { watcher.on_start(seat.position); });
}

void Seating::tend_archive() {
  for (const SequencePtr& sequence : seated_) {
    if (sequence->seat.restoration && !sequence->ended) restore(*sequence);
  }
  // Without a folder, nothing is copied until the cache is full.
  const MemoryPlan& plan = workspace_.plan;
  const size_t held = cache_.size_bytes();
  if (archive_.has_folder() || 2 * held >= plan.cache_cap_bytes || 2 * pool_.free_pages() < pool_.total())
    archive_.expect(held);
  if (archive_.has_folder()) cache_.save_one(seated_.empty() ? 0 : kUnsavedSeconds);
}

bool Seating::extend(Sequence& sequence, int tokens) {
  std::vector<int>& pages = sequence.seat.pages;
  while (std::ssize(pages) < pages_for(tokens)) {
    if (!cache_.free_a_page()) return false;
    const auto index = static_cast<int>(pages.size());
    pages.push_back(pool_.take());
    workspace_.store.map_page(sequence.seat.lane, index, pages.back());
    // The MTP layer reads every prompt row but may skip a reply's, and must not find another sequence's leavings there.
    const bool holds_reply = (index + 1) * kPageTokens > sequence.size();
    if (holds_reply && workspace_.model.info().has_mtp) workspace_.store.clear_page(pages.back());
  }
  return true;
}

void Seating::grow(int lookahead) {
  for (size_t index = 0; index < seated_.size();) {
    Sequence& sequence = *seated_[index];
    if (sequence.ended || sequence.paused_since || extend(sequence, sequence.size())) {
      ++index;
      continue;
    }
    const auto idle = std::ranges::find_if(seated_, [](const auto& one) { return one->ended || one->paused_since; });
    set_aside(idle != seated_.end() ? *idle : seated_.back());
    index = 0;
  }
  for (const SequencePtr& sequence : seated_) {
    if (sequence->ended || sequence->paused_since || !sequence->request.draft) continue;
    extend(*sequence, std::min(sequence->size() + lookahead, sequence->final_size));
  }
}

void Seating::requeue_overruled() {
  for (size_t index = seated_.size(); index-- > 0;) {
    if (seated_[index]->seat.overruled) set_aside(seated_[index]);
  }
}

void Seating::set_aside_paused() {
  const auto sequence = std::ranges::find_if(seated_, [](const SequencePtr& one) {
    return one->paused_since && seconds_since(*one->paused_since) > kLongPauseSeconds;
  });
  if (sequence != seated_.end()) set_aside(*sequence);
}

// Its tokens are all that it needs: reading them again, from whatever is cached by then, gives the same bits.
void Seating::set_aside(SequencePtr sequence) {
  if (sequence->key && !sequence->ended) {
    sequence->renew_key();
    if (sequence->seat.pending_rows == 0 && cache_.can_keep(sequence->seat.position)) keep_in_cache(*sequence);
  }
  if (sequence->failed()) cache_.forget(sequence->id);
  if (!sequence->ended && !sequence->seat.overruled) ++set_aside_;
  unseat(*sequence);
  std::erase(seated_, sequence);
  enqueue(std::move(sequence));
}

void Seating::unseat(Sequence& sequence) {
  pool_.release(sequence.seat.pages, PageHolder::kLane);
  free_lanes_.push_back(sequence.seat.lane);
  sequence.seat = {};
}

std::vector<SequencePtr> Seating::abandon() {
  for (const SequencePtr& sequence : seated_) unseat(*sequence);
  std::vector<SequencePtr> sequences = std::exchange(seated_, {});
  sequences.insert(sequences.end(), queue_.begin(), queue_.end());
  queue_.clear();
  return sequences;
}

}  // namespace lockstep
