#include "text/reply/code_tracker.h"

#include <algorithm>

#include "text/utf8.h"

namespace lockstep {
namespace {

constexpr size_t kCodeIndent = 4;  // and the width of a tab

struct LineRest {
  std::string_view text;
  size_t column = 0;
};

// The marks of block quotes count as indentation.
LineRest past_indent(LineRest rest) {
  for (; rest.text.starts_with(' ') || rest.text.starts_with('\t') || rest.text.starts_with('>');
       rest.text.remove_prefix(1)) {
    rest.column += rest.text[0] == '\t' ? kCodeIndent - rest.column % kCodeIndent : 1;
  }
  return rest;
}

// The length of the bullet or number that opens a list item, or 0.
size_t list_marker_size(std::string_view text) {
  const size_t digits = std::min(text.find_first_not_of("0123456789"), text.size());
  if (digits + 1 >= text.size() || (text[digits + 1] != ' ' && text[digits + 1] != '\t')) return 0;
  return std::string_view(digits > 0 ? ".)" : "-*+").find(text[digits]) == std::string_view::npos ? 0 : digits + 1;
}

std::string_view leading_run(std::string_view text) {
  return text.empty() ? text : text.substr(0, text.find_first_not_of(text[0]));
}

// The fence that `line` would open a block with, or nothing.
std::string_view opening_fence(std::string_view line) {
  const std::string_view run = leading_run(line);
  const bool ticks = run.starts_with("```") && line.find('`', run.size()) == std::string_view::npos;
  return ticks || run.starts_with("~~~") ? run : std::string_view();
}

// The backticks whose span is open after `line`, given those that were open before it.
std::string_view open_span(std::string_view open, std::string_view line) {
  for (size_t at = line.find('`'); at != std::string_view::npos;) {
    const std::string_view run = leading_run(line.substr(at));
    if (open.empty() || open == run) open = open.empty() ? run : std::string_view();
    at = line.find('`', at + run.size());
  }
  return open;
}

}  // namespace

void CodeTracker::push(std::string_view text) {
  for (const char byte : text) {
    if (byte == '\n') {
      end_line();
    } else {
      line_ += byte;
    }
  }
}

void CodeTracker::end_line() {
  bool is_prose = false;
  if (!trim(line_).empty()) {
    const bool was_in_fence = !fence_.empty() && past_indent({line_}).column >= least_column_;
    if (!in_fence()) fence_.clear();
    if (!was_in_fence) read_line_outside_fence();
    is_prose = !was_in_fence && fence_.empty();
  }
  span_ = std::string(is_prose ? open_span(span_, line_) : "");
  line_.clear();
}

void CodeTracker::read_line_outside_fence() {
  LineRest rest = past_indent({line_});
  while (!items_.empty() && items_.back() > rest.column) items_.pop_back();
  while (const size_t marker = list_marker_size(rest.text)) {
    rest = past_indent({rest.text.substr(marker), rest.column + marker});
    items_.push_back(rest.column);
  }
  fence_ = opening_fence(rest.text);
  fence_column_ = rest.column;
  // Models often leave the contents of a slightly indented block at the margin, so such a block lasts to its fence.
  // One that is indented further is part of a list item, or is itself indented code, and ends with that.
  const size_t item = items_.empty() ? 0 : items_.back();
  const bool is_in_item = item > 0 && rest.column < item + kCodeIndent;
  least_column_ = is_in_item ? item : std::min(rest.column, item + kCodeIndent);
  if (rest.column < kCodeIndent && !trim_start(line_).starts_with('>')) least_column_ = 0;
}

// If the last line ended here, and were not blank.
bool CodeTracker::in_fence() const {
  if (fence_.empty()) return false;
  const LineRest rest = past_indent({line_});
  const std::string_view text = trim_end(rest.text);
  const bool is_quoted_inside = least_column_ == 0 && trim_start(line_).starts_with('>');
  const bool closes = text.starts_with(fence_) && leading_run(text) == text && !is_quoted_inside &&
                      rest.column < fence_column_ + kCodeIndent;
  return rest.column >= least_column_ && !closes;
}

bool CodeTracker::in_code() const {
  if (in_fence()) return true;
  if (!fence_.empty() && trim(line_).starts_with(fence_)) return false;
  return !open_span("", line_).empty();
}

bool CodeTracker::at_line_start() const {
  return line_.size() < kCodeIndent && line_.find_first_not_of(' ') == std::string::npos && span_.empty() &&
         !in_fence();
}

}  // namespace lockstep
