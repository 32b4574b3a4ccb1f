#include "text/reply/untagged_calls.h"

#include <utility>

#include "text/tags.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

// Llama's mark before a call, which its templates write only for their built-in tools.
constexpr std::string_view kPythonTag = "<|python_tag|>";

std::string without_separators(std::string_view text) {
  std::string marks(text);
  std::erase_if(marks, [](char byte) { return std::string_view(" \t\r\n,;[]").find(byte) != std::string_view::npos; });
  return marks;
}

// Empty unless `text` is in quotes.
std::string_view inside_quotes(std::string_view text) {
  text = trim(text);
  const bool is_quoted = text.size() >= 2 && (text[0] == '"' || text[0] == '\'') && text.back() == text[0];
  return is_quoted ? text.substr(1, text.size() - 2) : std::string_view();
}

}  // namespace

UntaggedCalls::UntaggedCalls(const ParameterTypes& types, const OwnCallFormat* format, bool starts_reply)
    : types_(types), format_(format), starts_reply_(starts_reply) {}

UntaggedCalls::Verdict UntaggedCalls::push(std::string_view character) {
  return object_.empty() ? read_gap(character) : read_object(character);
}

bool UntaggedCalls::is_opener(std::string_view marks, bool or_its_start) const {
  if (format_ == nullptr) return false;
  const std::string words = without_separators(format_->open);
  return or_its_start ? words.starts_with(marks) || kPythonTag.starts_with(marks)
                      : words == marks || kPythonTag == marks;
}

UntaggedCalls::Verdict UntaggedCalls::read_gap(std::string_view character) {
  if (character == "{" && (marks_.empty() || is_opener(marks_, false))) {
    was_opened_ = was_opened_ || !marks_.empty();
    gap_.clear();
    marks_.clear();
    has_name_ = has_arguments_ = has_id_ = false;
    part_start_ = 1;
    return read_object(character);
  }
  gap_ += character;
  marks_ += without_separators(character);
  if (!tagged_.empty()) {
    const std::string closer = format_ != nullptr ? without_separators(format_->close) : "";
    if (marks_ == kToolCallClose) {
      gap_.clear();
      return Verdict::kCalls;
    }
    if (!marks_.empty() && marks_ == closer) {
      gap_.clear();
      marks_.clear();
    }
    if (kToolCallClose.starts_with(marks_) || closer.starts_with(marks_)) return Verdict::kUndecided;
  }
  if (is_opener(marks_, true)) return Verdict::kUndecided;
  return was_opened_ && !tagged_.empty() ? Verdict::kCalls : Verdict::kText;
}

UntaggedCalls::Verdict UntaggedCalls::read_object(std::string_view character) {
  const char byte = character[0];
  const bool is_outermost = !nesting_.in_string() && nesting_.depth() == 1;
  if (is_outermost && byte == ':' && !take_key()) return Verdict::kText;
  if (is_outermost && (byte == ',' || byte == '}') && !take_value()) return Verdict::kText;
  // Prose that merely starts with a brace is let go at once.
  if (is_outermost && key_.empty() && std::string_view("\"',} \t\r\n").find(byte) == std::string_view::npos) {
    return Verdict::kText;
  }
  object_ += character;
  nesting_.push(byte);
  const bool is_broken_off = !nesting_.in_string() && object_.ends_with(kToolCallClose);
  if (!nesting_.at_top() && !is_broken_off) return Verdict::kUndecided;
  if (!has_name_ || (has_id_ && !has_arguments_)) return Verdict::kText;
  tagged_.append(kToolCallOpen).append(std::exchange(object_, {})).append(is_broken_off ? "" : kToolCallClose);
  return is_broken_off ? Verdict::kCalls : Verdict::kUndecided;
}

bool UntaggedCalls::take_key() {
  key_ = inside_quotes(std::string_view(object_).substr(part_start_));
  part_start_ = object_.size() + 1;
  has_arguments_ = has_arguments_ || key_ == "arguments" || key_ == "parameters";
  has_id_ = has_id_ || key_ == "id";
  return key_ == "name" || key_ == "arguments" || key_ == "parameters" || key_ == "type" || key_ == "id";
}

bool UntaggedCalls::take_value() {
  const std::string key = std::exchange(key_, {});
  const std::string_view value = std::string_view(object_).substr(std::exchange(part_start_, object_.size() + 1));
  if (key == "type") return inside_quotes(value) == "function";
  if (key != "name") return true;
  has_name_ = types_.offers(inside_quotes(value));
  return has_name_;
}

UntaggedCalls::Verdict UntaggedCalls::finish() {
  if (format_ == nullptr || (!starts_reply_ && !was_opened_)) return Verdict::kText;
  if (!object_.empty()) {
    if (!has_name_ || !has_arguments_) return Verdict::kText;
    tagged_.append(kToolCallOpen).append(object_);
  }
  gap_.clear();
  return tagged_.empty() ? Verdict::kText : Verdict::kCalls;
}

}  // namespace lockstep
