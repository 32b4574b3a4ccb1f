#include "engine/cache/prompt_cache.h"

#include <algorithm>
#include <numeric>

namespace lockstep {
namespace {

constexpr size_t kMostCacheEntries = 2048;  // a look-up visits them all

}  // namespace

PromptCache::PromptCache(PagePool& pool, const LayerBytes& bytes, const MemoryPlan& plan, Saver save)
    : pool_(pool),
      bytes_(bytes),
      cap_bytes_(plan.cache_cap_bytes),
      save_(std::move(save)),
      free_slots_(plan.snapshots()) {
  std::iota(free_slots_.rbegin(), free_slots_.rend(), plan.store.lanes);
}

size_t PromptCache::size_bytes() const {
  return entries_.size() * bytes_.slot + pool_.pages_of(PageHolder::kCache) * bytes_.page;
}

bool PromptCache::can_keep(int length) const {
  return length > 0 && cap_bytes_ > 0 && bytes_.slot + pages_for(length) * bytes_.page <= cap_bytes_;
}

PromptCache::Match PromptCache::find(const PrefixKey& key, int limit) { return find_entry(key, 1, limit); }

PromptCache::Match PromptCache::find_entry(const PrefixKey& key, int least, int most) {
  Match match;
  auto best = entries_.end();
  for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
    if (entry->length < least) continue;
    const int common = std::min(key.likely_common(*entry->key), most);
    match.seen = std::max(match.seen, common);
    if (recurrent() && common < entry->length) continue;
    const int length = std::min(common, entry->length);
    if (length < std::max(least, match.length)) continue;
    match.length = length;
    best = entry;
  }
  if (best == entries_.end() || !key.shares(*best->key, match.length)) return {.seen = match.seen};
  entries_.splice(entries_.end(), entries_, best);
  match.slot = best->slot;
  match.pages = std::span(best->pages).first(pages_for(match.length));
  return match;
}

int PromptCache::take_slot() {
  if (free_slots_.empty() && !entries_.empty()) evict(entries_.begin());
  if (free_slots_.empty()) return kNone;
  const int slot = free_slots_.back();
  free_slots_.pop_back();
  return slot;
}

void PromptCache::return_slot(int slot) {
  if (slot != kNone) free_slots_.push_back(slot);
}

void PromptCache::insert(PrefixKeyPtr key, int length, int slot, std::span<const int> pages, uint64_t origin) {
  if (!can_keep(length) || has(*key, length)) return return_slot(slot);
  // Without recurrent state, an entry serves all its own prefixes.
  for (auto entry = entries_.begin(); !recurrent() && entry != entries_.end();) {
    const bool covered = entry->length <= std::min(length, key->likely_common(*entry->key));
    entry = covered ? drop(entry) : std::next(entry);
  }
  pages = pages.first(pages_for(length));
  pool_.hold(pages, PageHolder::kCache);
  entries_.push_back({std::move(key), length, slot, {pages.begin(), pages.end()}, origin});
  while (size_bytes() > cap_bytes_ || entries_.size() > kMostCacheEntries) evict(entries_.begin());
}

void PromptCache::forget(uint64_t origin) {
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    entry = entry->origin == origin ? drop(entry) : std::next(entry);
  }
}

void PromptCache::clear() {
  while (!entries_.empty()) drop(entries_.begin());
}

bool PromptCache::free_a_page() {
  // A lane that holds an entry's last page holds those before it too, so evicting that entry would free nothing.
  for (auto entry = entries_.begin(); !pool_.has_free() && entry != entries_.end();) {
    entry = pool_.in_lane(entry->pages.back()) ? std::next(entry) : evict(entry);
  }
  return pool_.has_free();
}

bool PromptCache::has_unsaved() const { return !std::ranges::all_of(entries_, &Entry::is_saved); }

void PromptCache::save_one(double least_seconds) {
  const auto entry = std::find_if(entries_.rbegin(), entries_.rend(), [&](const Entry& one) {
    return !one.is_saved && seconds_since(one.made) >= least_seconds;
  });
  if (entry != entries_.rend()) entry->is_saved = save_(*entry->key, entry->length, entry->slot, entry->pages);
}

PromptCache::Entries::iterator PromptCache::evict(Entries::iterator entry) {
  if (save_) save_(*entry->key, entry->length, entry->slot, entry->pages);
  return drop(entry);
}

PromptCache::Entries::iterator PromptCache::drop(Entries::iterator entry) {
  pool_.release(entry->pages, PageHolder::kCache);
  return_slot(entry->slot);
  return entries_.erase(entry);
}

}  // namespace lockstep
