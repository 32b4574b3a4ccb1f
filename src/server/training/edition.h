#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "engine/request.h"

namespace lockstep {

// All that a trainer can change of what requests meet.
struct Edition {
  WeightsVersionPtr weights;
  std::map<std::string, AdapterPtr> adapters;  // by the name that requests give as their model
  bool has_had_adapters = false;               // then a misspelt name must not get the model itself
  std::string cache_salt;                      // new each time that the cache is cleared
};

// Any thread may use it.
class CurrentEdition {
 public:
  explicit CurrentEdition(Edition first) : edition_(std::make_shared<Edition>(std::move(first))) {}

  [[nodiscard]] std::shared_ptr<const Edition> get() const {
    const std::lock_guard lock(mutex_);
    return edition_;
  }

  template <typename Change>
  void change(const Change& change) {
    const std::lock_guard lock(mutex_);
    Edition next = *edition_;
    change(next);
    edition_ = std::make_shared<Edition>(std::move(next));
  }

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<const Edition> edition_;
};

}  // namespace lockstep
