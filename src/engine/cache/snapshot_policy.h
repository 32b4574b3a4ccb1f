#pragma once

#include <span>
#include <vector>

#include "engine/cache/prompt_cache.h"
#include "engine/sequence.h"

namespace lockstep {

// Decides at which lengths the cache keeps a prompt that is being read. It marks them in the sequence's seat, and the
// chunk that passes a mark writes the snapshot.
class SnapshotPolicy {
 public:
  SnapshotPolicy(PromptCache& cache, const LayerBytes& bytes);

  // For a sequence that was just seated. `branch` is where its prompt leaves every one that the cache has seen.
  void place_marks(Sequence& sequence, int branch);
  // Whether one of `seated` is about to put a longer prefix of `sequence` in the cache than the `cached` tokens that
  // are there, up to `limit`. That one is then asked to.
  bool waits_for_another(const Sequence& sequence, std::span<const SequencePtr> seated, int cached, int limit);
  // Clears the marks up to `end`, and takes a slot from the cache for each snapshot that is still worth writing.
  std::vector<Snapshot> take_snapshots(Sequence& sequence, int end);

 private:
  PromptCache& cache_;
  int interval_;
};

}  // namespace lockstep
