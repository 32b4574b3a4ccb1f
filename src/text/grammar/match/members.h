#pragma once

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::grammar {

// The keys of each object and the items of each unique array so far, by the container's start in the text. They follow
// from the text alone, so all threads share them.
class Members {
 public:
  void add(int container, std::string identity) {
    Identities& identities = by_container_[container];
    const auto [entry, added] = identities.insert(std::move(identity));
    if (added) order_.emplace_back(container, entry);
    most_ = std::max(most_, identities.size());
  }

  [[nodiscard]] bool has(int container, std::string_view identity) const {
    const auto found = by_container_.find(container);
    return found != by_container_.end() && found->second.contains(identity);
  }

  [[nodiscard]] bool has_one_starting(int container, std::string_view start) const {
    const auto found = by_container_.find(container);
    if (found == by_container_.end()) return false;
    const auto next = found->second.lower_bound(start);
    return next != found->second.end() && next->starts_with(start);
  }

  [[nodiscard]] size_t size() const { return order_.size(); }
  [[nodiscard]] size_t most_in_one() const { return most_; }

  // Forgets the latest.
  void shrink(size_t size) {
    for (; order_.size() > size; order_.pop_back()) {
      const auto found = by_container_.find(order_.back().first);
      found->second.erase(order_.back().second);
      if (found->second.empty()) by_container_.erase(found);
    }
  }

 private:
  using Identities = std::set<std::string, std::less<>>;

  std::map<int, Identities> by_container_;
  std::vector<std::pair<int, Identities::iterator>> order_;
  size_t most_ = 0;
};

}  // namespace lockstep::grammar
