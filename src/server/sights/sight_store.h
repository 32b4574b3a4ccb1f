#pragma once

#include <algorithm>
#include <atomic>

#include "base/recent.h"
#include "media/sizes.h"
#include "server/http/memory_budget.h"

namespace lockstep {

// What requests with images and videos share. Any thread may use it.
struct SightStore {
  // It keeps a third more images than fill a context, so that the longest history is still decoded only once.
  SightStore(const SizeRules& size_rules, int context)
      : rules(size_rules), recent(std::max(size_t{4} * kRowPixels * context, size_t{256} << 20)) {}

  const SizeRules rules;
  Recent<Sight> recent;  // by a hash of the caller and the file
  MemoryBudget decoding_memory{size_t{2} << 30};
  std::atomic<uint64_t> decoded = 0;
};

}  // namespace lockstep
