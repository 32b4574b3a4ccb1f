#include "text/reply/stop_matcher.h"

#include <algorithm>
#include <utility>

#include "text/utf8.h"

namespace lockstep {

void StopMatcher::Search::advance(char byte) {
  while (matched > 0 && stop[matched] != byte) matched = borders[matched];
  if (stop[matched] == byte) ++matched;
}

StopMatcher::StopMatcher(const std::vector<std::string>& stops) {
  for (const std::string& stop : stops) {
    if (stop.empty()) continue;
    Search search{.stop = valid_utf8(stop), .borders = {0, 0}};
    for (const char byte : std::string_view(search.stop).substr(1)) {
      search.advance(byte);
      search.borders.push_back(search.matched);
    }
    search.matched = 0;
    searches_.push_back(std::move(search));
  }
}

std::string StopMatcher::push(std::string_view text) {
  std::string clear;
  for (const char byte : text) {
    if (match_) break;
    held_ += byte;
    size_t longest = 0;
    for (Search& search : searches_) {
      search.advance(byte);
      longest = std::max(longest, search.matched);
      if (search.matched == search.stop.size() && search.matched > (match_ ? match_->size() : 0)) match_ = search.stop;
    }
    const size_t size = held_.size() - (match_ ? match_->size() : longest);
    clear.append(held_, 0, size);
    held_.erase(0, match_ ? held_.size() : size);
  }
  return clear;
}

std::string StopMatcher::flush() {
  for (Search& search : searches_) search.matched = 0;
  return std::exchange(held_, {});
}

}  // namespace lockstep
