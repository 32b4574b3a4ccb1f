#include "text/reply/stop_matcher.h"

#include <algorithm>
#include <utility>

#include "text/utf8.h"

namespace lockstep {

StopStrings::StopStrings(const std::vector<std::string>& stops) {
  const auto tables = std::make_shared<Tables>();
  tables_ = tables;
  for (const std::string& stop : stops) {
    if (stop.empty()) continue;
    const size_t index = tables->strings.size();
    const std::string_view text = tables->strings.emplace_back(valid_utf8(stop));
    std::vector<uint32_t>& borders = tables->borders.emplace_back(text.size() + 1);
    for (size_t length = 1; length < text.size(); ++length) {
      borders[length + 1] = advance(index, borders[length], text[length]);
    }
  }
}

uint32_t StopStrings::advance(size_t string, uint32_t matched, char byte) const {
  const std::string& stop = tables_->strings[string];
  while (matched > 0 && stop[matched] != byte) matched = tables_->borders[string][matched];
  return stop[matched] == byte ? matched + 1 : 0;
}

std::string StopMatcher::push(std::string_view text) {
  const std::vector<std::string>& strings = stops_.strings();
  std::string clear;
  for (const char byte : text) {
    if (match_) break;
    held_ += byte;
    size_t longest = 0;
    for (size_t index = 0; index < strings.size(); ++index) {
      const size_t matched = matched_[index] = stops_.advance(index, matched_[index], byte);
      longest = std::max(longest, matched);
      if (matched == strings[index].size() && matched > (match_ ? match_->size() : 0)) match_ = strings[index];
    }
    const size_t size = held_.size() - (match_ ? match_->size() : longest);
    clear.append(held_, 0, size);
    held_.erase(0, match_ ? held_.size() : size);
  }
  return clear;
}

std::string StopMatcher::flush() {
  std::ranges::fill(matched_, 0);
  return std::exchange(held_, {});
}

}  // namespace lockstep
