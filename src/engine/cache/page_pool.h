#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace lockstep {

enum class PageHolder { kLane, kCache };

// Counts who holds each page. A page that only the cache holds can be had by evicting.
class PagePool {
 public:
  explicit PagePool(int pages);

  [[nodiscard]] int total() const { return static_cast<int>(lanes_.counts.size()); }
  [[nodiscard]] bool has_free() const { return !free_.empty(); }
  [[nodiscard]] int free_pages() const { return static_cast<int>(free_.size()); }
  [[nodiscard]] int pages_of(PageHolder holder) const { return (holder == PageHolder::kLane ? lanes_ : cache_).pages; }
  [[nodiscard]] bool in_lane(int page) const { return lanes_.counts[page] > 0; }

  // A free page, now held by a lane.
  int take();
  void hold(std::span<const int> pages, PageHolder holder);
  void release(std::span<const int> pages, PageHolder holder);

 private:
  struct Holds {
    std::vector<int> counts;  // by page
    int pages = 0;            // with a count above 0
  };

  Holds& holds_of(PageHolder holder) { return holder == PageHolder::kLane ? lanes_ : cache_; }

  Holds lanes_;
  Holds cache_;
  std::vector<int> free_;  // the last freed is the first taken, so a host touches no more memory than it must
};

}  // namespace lockstep
