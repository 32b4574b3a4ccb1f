#pragma once

#include <span>
#include <vector>

#include "engine/round/workspace.h"
#include "engine/sequence.h"

namespace lockstep {

// Keeps the adapters of seated sequences on the device, and as many that were used last as there are lanes.
class AdapterShelf {
 public:
  explicit AdapterShelf(Workspace& workspace) : workspace_(workspace), places_(workspace.plan.store.lanes) {}
  AdapterShelf(const AdapterShelf&) = delete;
  AdapterShelf& operator=(const AdapterShelf&) = delete;
  ~AdapterShelf();

  // Gives each seat its adapter's place. A sequence whose adapter finds no room fails.
  void tend(std::span<const SequencePtr> seated);

 private:
  struct Place {
    std::weak_ptr<const Adapter> adapter;
    Buffer values;
    uint64_t last_use = 0;
  };

  int place_of(const AdapterPtr& adapter);
  void bring(const Adapter& adapter, int index);

  Workspace& workspace_;
  std::vector<Place> places_;
  Buffer table_;  // of LowRank: [places][sites][kMostAdaptedParts]
  uint64_t rounds_ = 0;
};

}  // namespace lockstep
