#include "engine/cache/page_pool.h"

#include <numeric>

namespace lockstep {

PagePool::PagePool(int pages) : lanes_{std::vector<int>(pages)}, cache_{std::vector<int>(pages)}, free_(pages) {
  std::iota(free_.rbegin(), free_.rend(), 0);
}

int PagePool::take() {
  const int page = free_.back();
  free_.pop_back();
  hold({&page, 1}, PageHolder::kLane);
  return page;
}

void PagePool::hold(std::span<const int> pages, PageHolder holder) {
  Holds& holds = holds_of(holder);
  for (const int page : pages) {
    if (holds.counts[page]++ == 0) ++holds.pages;
  }
}

void PagePool::release(std::span<const int> pages, PageHolder holder) {
  Holds& holds = holds_of(holder);
  for (const int page : pages) {
    if (--holds.counts[page] > 0) continue;
    --holds.pages;
    if (lanes_.counts[page] == 0 && cache_.counts[page] == 0) free_.push_back(page);
  }
}

}  // namespace lockstep
