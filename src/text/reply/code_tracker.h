#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

// Knows whether the text so far ends inside Markdown code: a fenced block, or backticks on the last line.
class CodeTracker {
 public:
  void push(std::string_view text);
  [[nodiscard]] bool in_code() const;
  // Whether what comes next starts a line that is no code: fenced, indented, or after backticks of the same paragraph.
  [[nodiscard]] bool at_line_start() const;

 private:
  [[nodiscard]] bool in_fence() const;
  void end_line();
  void read_line_outside_fence();

  std::string line_;
  std::vector<size_t> items_;  // the columns at which the open list items' contents start, rising
  std::string fence_;          // that opened the block
  std::string span_;           // the backticks that the paragraph's earlier lines left open
  size_t fence_column_ = 0;
  size_t least_column_ = 0;  // a line that starts before it ends the block
};

}  // namespace lockstep
