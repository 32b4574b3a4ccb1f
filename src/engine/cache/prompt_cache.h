#pragma once

#include <list>
#include <span>
#include <vector>

#include "engine/cache/page_pool.h"
#include "engine/cache/prefix_key.h"
#include "engine/clock.h"
#include "engine/memory/memory_plan.h"

namespace lockstep {

// Prefixes that were read before: their pages and, in a recurrent model, a snapshot of the state after them. Such a
// state cannot be cut back, so a prompt resumes only where an entry ends; without one, it resumes anywhere in an entry.
// The cache only keeps accounts: it queues no work on the device.
class PromptCache {
 public:
  // Valid until the cache is next changed.
  struct Match {
    int length = 0;
    int slot = kNone;
    std::span<const int> pages;  // the last may be part full, and is then not the resuming lane's to write
    int seen = 0;                // the longest prefix shared with any entry's tokens: where the prompt branches off
  };

  // Copies a prefix elsewhere, and says whether that is done.
  using Saver = std::function<bool(const PrefixKey& key, int length, int slot, std::span<const int> pages)>;

  // `save` gets each entry that is evicted for room.
  PromptCache(PagePool& pool, const LayerBytes& bytes, const MemoryPlan& plan, Saver save = {});

  [[nodiscard]] bool recurrent() const { return bytes_.slot > 0; }
  [[nodiscard]] size_t size_bytes() const;
  // Whether a prefix of this length is within the cap.
  [[nodiscard]] bool can_keep(int length) const;

  // The longest prefix of `key`, up to `limit`, that can be resumed. Finding an entry counts as using it.
  Match find(const PrefixKey& key, int limit);
  // The same for exactly this length.
  bool has(const PrefixKey& key, int length) { return find_entry(key, length, length).length == length; }

  // A slot for a snapshot, if need be by evicting; kNone if all are taken and not yet inserted.
  int take_slot();
  void return_slot(int slot);
  // Keeps the first `length` tokens of `key`, with `slot` (kNone without recurrent state) and the pages that they fill.
  void insert(PrefixKeyPtr key, int length, int slot, std::span<const int> pages, uint64_t origin);
  // Drops what one request inserted.
  void forget(uint64_t origin);
  void clear();
  // Evicts until the pool has a free page. False if lanes hold them all.
  bool free_a_page();

  [[nodiscard]] bool has_unsaved() const;
  // Saves one entry ahead of its eviction: the most recently used of those that are so old.
  void save_one(double least_seconds);

 private:
  struct Entry {
    PrefixKeyPtr key;
    int length = 0;
    int slot = kNone;
    std::vector<int> pages;
    uint64_t origin = 0;
    Instant made = now();
    bool is_saved = false;
  };
  using Entries = std::list<Entry>;

  Match find_entry(const PrefixKey& key, int least, int most);
  Entries::iterator evict(Entries::iterator entry);
  Entries::iterator drop(Entries::iterator entry);

  PagePool& pool_;
  LayerBytes bytes_;
  size_t cap_bytes_;
  Saver save_;
  Entries entries_;  // the least recently used first
  std::vector<int> free_slots_;
};

}  // namespace lockstep
