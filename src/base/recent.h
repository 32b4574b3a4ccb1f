#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>

namespace lockstep {

// The values that were used last, within a size. Any thread may call.
template <typename Value>
class Recent {
 public:
  explicit Recent(size_t most_bytes) : most_bytes_(most_bytes) {}

  std::shared_ptr<const Value> find(std::string_view key) {
    const std::scoped_lock lock(mutex_);
    const auto found = by_key_.find(key);
    if (found == by_key_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return found->second->value;
  }

  void keep(std::string key, std::shared_ptr<const Value> value) {
    const size_t size = key.size() + value->size_bytes();
    const std::scoped_lock lock(mutex_);
    if (by_key_.contains(key)) return;
    entries_.push_front({std::move(key), std::move(value), size});
    by_key_.emplace(entries_.front().key, entries_.begin());
    for (size_bytes_ += size; size_bytes_ > most_bytes_; entries_.pop_back()) {
      size_bytes_ -= entries_.back().size_bytes;
      by_key_.erase(entries_.back().key);
    }
  }

 private:
  struct Entry {
    std::string key;
    std::shared_ptr<const Value> value;
    size_t size_bytes;
  };

  size_t most_bytes_;
  std::mutex mutex_;
  std::list<Entry> entries_;
  std::unordered_map<std::string_view, typename std::list<Entry>::iterator> by_key_;
  size_t size_bytes_ = 0;
};

}  // namespace lockstep
