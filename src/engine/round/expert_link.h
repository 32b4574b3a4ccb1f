#pragma once

#include <utility>

#include "models/model.h"

namespace lockstep {

// What rounds fetch from the host's memory, and how long that takes. All zeros for a model that is whole on the device.
class ExpertLink {
 public:
  explicit ExpertLink(const ModelInfo& model)
      : cache_(model.expert_cache), bytes_per_second_(cache_ ? cache_->measure_link() : 0) {}

  explicit operator bool() const { return cache_ != nullptr; }
  [[nodiscard]] double bytes_per_second() const { return bytes_per_second_; }
  [[nodiscard]] double seconds(const ExpertTraffic& traffic) const {
    return cache_ ? static_cast<double>(traffic.fetched_bytes) / bytes_per_second_ : 0;
  }

  // Since the last call.
  ExpertTraffic take_traffic() {
    const ExpertTraffic before = cache_ ? std::exchange(seen_, cache_->traffic()) : seen_;
    return seen_.since(before);
  }

 private:
  std::shared_ptr<ExpertCache> cache_;
  double bytes_per_second_;
  ExpertTraffic seen_;
};

}  // namespace lockstep
