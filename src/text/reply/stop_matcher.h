#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

// Stop strings, made ready for Knuth, Morris and Pratt's search. Copies share them, so a request's replies hold one
// set.
class StopStrings {
 public:
  StopStrings() : StopStrings(std::vector<std::string>()) {}
  StopStrings(std::initializer_list<std::string> stops) : StopStrings(std::vector<std::string>(stops)) {}
  StopStrings(const std::vector<std::string>& stops);

  // Valid UTF-8, and none is empty.
  [[nodiscard]] const std::vector<std::string>& strings() const { return tables_->strings; }
  // How much of a string is matched after `byte`, if `matched` bytes were before it, which is not all.
  [[nodiscard]] uint32_t advance(size_t string, uint32_t matched, char byte) const;

 private:
  struct Tables {
    std::vector<std::string> strings;
    // For each string, by length: the longest proper suffix of that much of it that also starts it.
    std::vector<std::vector<uint32_t>> borders;
  };
  std::shared_ptr<const Tables> tables_;
};

// Looks for stop strings in text that comes in pieces, in time linear in the text. The one that ends first counts, and
// the longest of those.
class StopMatcher {
 public:
  explicit StopMatcher(const StopStrings& stops) : stops_(stops), matched_(stops.strings().size()) {}

  // Returns the text that can no longer be part of a stop string. After a match it returns nothing more.
  std::string push(std::string_view text);
  // Returns what is held back, and starts afresh.
  std::string flush();

  [[nodiscard]] const std::optional<std::string>& match() const { return match_; }

 private:
  StopStrings stops_;
  std::vector<uint32_t> matched_;  // bytes of each string
  std::string held_;
  std::optional<std::string> match_;
};

}  // namespace lockstep
