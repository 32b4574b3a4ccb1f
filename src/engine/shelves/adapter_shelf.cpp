#include "engine/shelves/adapter_shelf.h"

#include <algorithm>

#include "base/error.h"
#include "base/progress.h"

namespace lockstep {

AdapterShelf::~AdapterShelf() { workspace_.model.drop_adapters(); }

void AdapterShelf::tend(std::span<const SequencePtr> seated) {
  ++rounds_;
  for (const SequencePtr& sequence : seated) {
    if (sequence->seat.adapter != kNone) places_[sequence->seat.adapter].last_use = rounds_;
  }
  for (const SequencePtr& sequence : seated) {
    if (!sequence->request.adapter || sequence->seat.adapter != kNone || sequence->ended) continue;
    try {
      sequence->seat.adapter = place_of(sequence->request.adapter);
    } catch (const Error& error) {
      sequence->end(Finish::kError, error.what());
    }
  }
}

int AdapterShelf::place_of(const AdapterPtr& adapter) {
  auto place = std::ranges::find_if(places_, [&](const Place& one) { return one.adapter.lock() == adapter; });
  if (place == places_.end()) {
    const size_t size_bytes = adapter->values.size() * sizeof(Bf16);
    const auto lacks_room = [&] { return workspace_.device.info().free_bytes < size_bytes; };
    for (Place& other : places_) {
      if (other.values && other.last_use < rounds_ && (other.adapter.expired() || lacks_room())) other = {};
    }
    place = std::ranges::min_element(places_, {}, &Place::last_use);
    *place = {};
    if (lacks_room()) fail("the device has no room for the adapter's {}", format_bytes(size_bytes));
    place->values = workspace_.device.allocate(size_bytes);
    bring(*adapter, static_cast<int>(place - places_.begin()));
    place->adapter = adapter;
  }
  place->last_use = rounds_;
  return static_cast<int>(place - places_.begin());
}

void AdapterShelf::bring(const Adapter& adapter, int index) {
  Device& device = workspace_.device;
  const size_t sites = workspace_.model.info().adapter_sites.size();
  if (!table_) table_ = device.allocate(places_.size() * sites * kMostAdaptedParts * sizeof(LowRank));
  const AdapterRoom room{places_[index].values.data<Bf16>(), table_.data<LowRank>(), index};
  if (workspace_.model.bring_adapter(device, adapter, room)) workspace_.round->renew_adapted_passes();
}

}  // namespace lockstep
