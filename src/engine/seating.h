#pragma once

#include <cstddef>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "engine/cache/prefix_archive.h"
#include "engine/cache/snapshot_policy.h"
#include "engine/round/workspace.h"
#include "engine/sequence.h"

namespace lockstep {

// Who has a lane and pages, and who waits for them. The oldest sequence can always go on, since the pool holds one
// whole context and every other holder can be evicted or set aside. It works between rounds.
// The order is that of arrival, but for one rule: a family of replies gives up lanes to those that wait behind it.
class Seating {
 public:
  Seating(Workspace& workspace, const EngineOptions& options);

  [[nodiscard]] const std::list<SequencePtr>& queue() const { return queue_; }
  [[nodiscard]] const std::vector<SequencePtr>& seated() const { return seated_; }  // the oldest first
  [[nodiscard]] int slot_of(const Sequence& sequence) const { return slots_[sequence.seat.lane]; }
  PromptCache& cache() { return cache_; }
  PrefixArchive& archive() { return archive_; }
  [[nodiscard]] bool is_saving() const {
    return archive_.has_folder() && (cache_.has_unsaved() || archive_.is_writing());
  }
  SnapshotPolicy& snapshots() { return snapshots_; }
  void describe(EngineStats& stats) const;

  void enqueue(SequencePtr sequence);
  // Frees what ended sequences hold, and adds those that have not been told so to `ended`. A sequence whose last rows
  // are pending stays for the round that applies them, so that the cache can keep its reply.
  void retire(std::vector<SequencePtr>& ended);
  // Seats what fits, from the longest cached prefix.
  void admit();
  // Goes on with the prefixes that are coming back, and saves one to the folder.
  void tend_archive();
  // Gives each sequence the pages for its next row, and if there are any to spare, for `lookahead` more.
  void grow(int lookahead);
  // A row cannot be taken out of a recurrent state, so a sequence whose draw was overruled is read again.
  void requeue_overruled();
  // After a round that read a prompt: the queue may now find its prefix cached.
  void note_progress() { admission_due_ = true; }
  // Ends every sequence with the tokens that it has.
  void abort_all();
  // Lets go of every sequence, and does not touch the device.
  std::vector<SequencePtr> abandon();

 private:
  enum class Admission { kSeated, kWaits, kLacksPages };

  // What a queued sequence would resume from, and the pages that it lacks for that, if above 0.
  struct Prospect {
    PromptCache::Match match;
    ptrdiff_t missing_pages = 0;
  };

  std::optional<Prospect> prospect_of(Sequence& sequence);
  Admission try_to_seat(const SequencePtr& sequence);
  void share_lanes();
  bool make_room(ptrdiff_t missing_pages, std::vector<SequencePtr>& family, size_t keeps);
  void seat(const SequencePtr& sequence, const PromptCache::Match& match);
  void restore(Sequence& sequence);
  void begin_reading(Sequence& sequence);
  bool extend(Sequence& sequence, int tokens);
  void read_routes(Sequence& sequence) const;
  void keep_in_cache(Sequence& sequence);
  void set_aside_paused();
  void set_aside(SequencePtr sequence);
  void unseat(Sequence& sequence);

  Workspace& workspace_;
  PagePool pool_;
  PrefixArchive archive_;
  PromptCache cache_;
  SnapshotPolicy snapshots_;
  std::list<SequencePtr> queue_;
  std::vector<SequencePtr> seated_;
  std::vector<int> free_lanes_;
  std::vector<int> slots_;  // by lane; a lane trades its slot for another when the cache keeps its state
  bool admission_due_ = false;
  uint64_t set_aside_ = 0;
};

}  // namespace lockstep
