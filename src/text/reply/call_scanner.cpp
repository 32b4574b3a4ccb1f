#include "text/reply/call_scanner.h"

#include <algorithm>
#include <utility>

#include "text/tags.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

std::string_view leading_run(std::string_view text) {
  return text.empty() ? text : text.substr(0, text.find_first_not_of(text[0]));
}

// The fence that `line` would open a block with, or nothing.
std::string_view opening_fence(std::string_view line) {
  line = trim_start(line);
  const std::string_view run = leading_run(line);
  const bool ticks = run.starts_with("```") && line.find('`', run.size()) == std::string_view::npos;
  return ticks || run.starts_with("~~~") ? run : std::string_view();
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
  const std::string_view line = trim(line_);
  if (fence_.empty()) {
    fence_ = opening_fence(line);
  } else if (line.starts_with(fence_) && leading_run(line) == line) {
    fence_.clear();
  }
  line_.clear();
}

bool CodeTracker::in_code() const {
  if (!fence_.empty()) return trim(line_) != fence_;
  std::string_view open;
  for (size_t at = line_.find('`'); at != std::string::npos;) {
    const std::string_view run = leading_run(std::string_view(line_).substr(at));
    if (open.empty() || open == run) open = open.empty() ? run : std::string_view();
    at = line_.find('`', at + run.size());
  }
  return !open.empty();
}

void CallScanner::push(std::string_view character) {
  if (!writer_.in_call() || place_ == Place::kAfterCall) held_ += character;
  switch (place_) {
    case Place::kText:
      return read_text();
    case Place::kCall:
      return read_call(character);
    case Place::kAfterCall:
      return read_after_call();
  }
}

void CallScanner::read_text() {
  if (!kToolCallOpen.starts_with(held_)) return release(held_.size() - (held_.back() == '<' ? 1 : 0));
  if (held_ != kToolCallOpen) return;
  if (code_.in_code()) return release(held_.size());
  place_ = Place::kCall;
}

void CallScanner::read_call(std::string_view character) {
  if (!reader_) {
    if (trim(character).empty()) return;
    reader_ = character == "{" ? make_json_call_reader(writer_) : make_xml_call_reader(writer_);
  }
  const CallReader::Progress progress = reader_->push(character);
  if (writer_.in_call()) held_.clear();
  if (progress == CallReader::Progress::kReading) return;

  reader_.reset();
  if (progress == CallReader::Progress::kNotACall) {
    place_ = Place::kText;
    release(1);
    read_held_again();
  } else if (progress == CallReader::Progress::kClosed) {
    end_call();
  } else {
    place_ = Place::kAfterCall;
    if (progress == CallReader::Progress::kBrokenOff) push(character);
  }
}

// The call ends with its closing tag, or with whatever else comes in place of that.
void CallScanner::read_after_call() {
  // Models often close a JSON call with one brace too many.
  const std::string_view next =
      std::string_view(held_).substr(std::min(held_.find_first_not_of(" \t\r\n}"), held_.size()));
  if (next == kToolCallClose) {
    held_.clear();
    end_call();
  } else if (next == kFunctionOpen) {  // a second function inside one pair of tags
    end_call();
    place_ = Place::kCall;
    read_held_again();
  } else if (!kToolCallClose.starts_with(next) && !kFunctionOpen.starts_with(next)) {
    end_call();
    read_held_again();
  }
}

void CallScanner::end_call() {
  writer_.end_call();
  place_ = Place::kText;
  code_ = {};
}

void CallScanner::release(size_t size) {
  if (size == 0) return;
  events_.push_back({ReplyEvent::Kind::kContent, held_.substr(0, size)});
  code_.push(events_.back().text);
  held_.erase(0, size);
}

void CallScanner::read_held_again() {
  for_each_character(std::exchange(held_, {}), [&](std::string_view character) { push(character); });
}

void CallScanner::finish(bool cut) {
  if (writer_.in_call()) {
    if (!cut && (place_ == Place::kAfterCall || reader_->finish())) end_call();
  } else if (place_ == Place::kText || !cut) {  // the start of a call that was cut is no text
    release(held_.size());
  }
  held_.clear();
}

std::vector<ReplyEvent> CallScanner::take_events() { return std::exchange(events_, {}); }

}  // namespace lockstep
