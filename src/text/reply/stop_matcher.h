#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

// Looks for stop strings in text that comes in pieces, in time linear in the text. The one that ends first counts, and
// the longest of those.
class StopMatcher {
 public:
  explicit StopMatcher(const std::vector<std::string>& stops);

  // Returns the text that can no longer be part of a stop string. After a match it returns nothing more.
  std::string push(std::string_view text);
  // Returns what is held back, and starts afresh.
  std::string flush();

  [[nodiscard]] const std::optional<std::string>& match() const { return match_; }

 private:
  // Knuth, Morris and Pratt's search.
  struct Search {
    std::string stop;
    std::vector<size_t> borders;  // by length: the longest proper suffix of that much of `stop` that also starts it
    size_t matched = 0;

    void advance(char byte);
  };

  std::vector<Search> searches_;
  std::string held_;
  std::optional<std::string> match_;
};

}  // namespace lockstep
