#include "text/reply/call_scanner.h"

#include <algorithm>
#include <array>
#include <utility>

#include "text/tags.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

// Some models wrap what stands between a call's tags in a fence, or list their calls there.
bool starts_wrapping(std::string_view marks) {
  return std::ranges::any_of(std::array<std::string_view, 4>{"[", "```[", "```json[", "```xml"},
                             [&](std::string_view wrapping) { return wrapping.starts_with(marks); });
}

}  // namespace

void CallScanner::push(std::string_view character) {
  if (!writer_.in_call() || place_ == Place::kAfterCall) held_ += character;
  switch (place_) {
    case Place::kText:
      return read_text();
    case Place::kUntaggedFunction:
      return read_untagged_function();
    case Place::kUntaggedJson:
      return settle_untagged_json(untagged_->push(character));
    case Place::kCall:
      return read_call(character);
    case Place::kAfterCall:
      return read_after_call();
  }
}

void CallScanner::read_text() {
  const bool starts_line = code_.at_line_start();
  if (held_ == kToolCallOpen) {
    if (code_.in_code()) return release(held_.size());
    place_ = Place::kCall;
  } else if (starts_line && held_ == kFunctionOpen) {
    place_ = Place::kUntaggedFunction;
  } else if (kToolCallOpen.starts_with(held_) || (starts_line && kFunctionOpen.starts_with(held_))) {
    return;
  } else if (starts_line && may_be_untagged_ && (own_format_ ? !trim(held_).empty() : held_ == "{")) {
    untagged_.emplace(types_, own_format_ ? &*own_format_ : nullptr, at_start_);
    place_ = Place::kUntaggedJson;
    read_again(std::exchange(held_, {}));
  } else {
    release(held_.size() - (held_.back() == '<' ? 1 : 0));
  }
}

// A line that only speaks of <function=NAME> is text, so the call's next tag must follow.
void CallScanner::read_untagged_function() {
  const std::string_view rest = std::string_view(held_).substr(kFunctionOpen.size());
  const size_t name_end = rest.find_first_of(">\n");
  if (name_end == std::string_view::npos) return rest.size() > kMostNameBytes ? give_up() : void();
  if (!types_.offers(bare_name(rest.substr(0, name_end)))) return give_up();
  const std::string_view next = trim_start(rest.substr(name_end + 1));
  for (const std::string_view tag : {kParameterOpen, kFunctionClose, kToolCallClose, std::string_view("{")}) {
    if (!tag.starts_with(next)) continue;
    if (tag != next) return;
    place_ = Place::kCall;
    return read_again(std::exchange(held_, {}));
  }
  give_up();
}

void CallScanner::settle_untagged_json(UntaggedCalls::Verdict verdict) {
  if (verdict == UntaggedCalls::Verdict::kUndecided) return;
  const bool was_allowed = std::exchange(may_be_untagged_, false);
  if (verdict == UntaggedCalls::Verdict::kText) {
    give_up();
  } else {
    held_.clear();
    place_ = Place::kText;
    read_again(untagged_->tagged());
  }
  may_be_untagged_ = was_allowed;
}

void CallScanner::read_call(std::string_view character) {
  if (!reader_) {
    if (trim(character).empty()) return;
    if (std::string marks = wrapping_ + std::string(character); starts_wrapping(marks)) {
      wrapping_ = std::move(marks);
      return;
    }
    reader_ = character == "{" ? make_json_call_reader(writer_) : make_xml_call_reader(writer_);
  }
  const CallReader::Progress progress = reader_->push(character);
  if (writer_.in_call()) held_.clear();
  if (progress == CallReader::Progress::kNotACall) give_up();
  if (progress == CallReader::Progress::kEnded) leave_call();
}

void CallScanner::leave_call() {
  const std::string unread = std::exchange(reader_, nullptr)->unread();
  place_ = Place::kAfterCall;
  read_again(unread);
}

// The call ends with its closing tag, or with whatever else comes in place of that.
void CallScanner::read_after_call() {
  // Models often close a JSON call with one brace too many.
  const size_t marks = held_.find_first_not_of(wrapping_.empty() ? " \t\r\n}" : " \t\r\n},]`");
  const std::string next = held_.substr(std::min(marks, held_.size()));
  if (next == kToolCallClose) {
    held_.clear();
    end_call();
  } else if (next == kFunctionOpen || (next == "{" && !wrapping_.empty())) {  // a second inside one pair of tags
    writer_.end_call();
    place_ = Place::kCall;
    held_.clear();
    read_again(next);
  } else if (!kToolCallClose.starts_with(next) && !kFunctionOpen.starts_with(next)) {
    end_call();
    read_again(std::exchange(held_, {}));
  }
}

void CallScanner::end_call() {
  writer_.end_call();
  place_ = Place::kText;
  code_ = {};
  wrapping_.clear();
  at_start_ = false;
}

void CallScanner::release(size_t size) {
  if (size == 0) return;
  events_.push_back({ReplyEvent::Kind::kContent, held_.substr(0, size)});
  code_.push(events_.back().text);
  at_start_ = at_start_ && trim(events_.back().text).empty();
  held_.erase(0, size);
}

// What is held is no call, though one may start inside it.
void CallScanner::give_up() {
  reader_.reset();
  wrapping_.clear();
  place_ = Place::kText;
  release(first_character(held_).size_bytes);
  read_again(std::exchange(held_, {}));
}

void CallScanner::read_again(const std::string& text) {
  for_each_character(text, [&](std::string_view character) { push(character); });
}

// Decides what the end of the text leaves undecided. True if that may have left something else so.
bool CallScanner::settle(bool cut) {
  switch (place_) {
    case Place::kText:
      release(held_.size());
      return false;
    case Place::kUntaggedFunction:
      give_up();
      return true;
    case Place::kUntaggedJson:
      settle_untagged_json(untagged_->finish());
      return true;
    case Place::kCall:
      // The start of a call that was cut is no text.
      if (cut || (writer_.in_call() && !reader_->finish())) return false;
      writer_.in_call() ? leave_call() : give_up();
      return true;
    case Place::kAfterCall:
      if (!cut) end_call();
      break;
  }
  return false;
}

void CallScanner::finish(bool cut) {
  while (settle(cut)) {
  }
  held_.clear();
}

std::vector<ReplyEvent> CallScanner::take_events() { return std::exchange(events_, {}); }

}  // namespace lockstep
