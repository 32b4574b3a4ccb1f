// <function=NAME>, then <parameter=KEY>VALUE</parameter> for each argument, then </function>.
#include <algorithm>
#include <utility>

#include "text/reply/call_reader.h"
#include "text/tags.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

constexpr size_t kMostNameBytes = 512;

enum class TagMatch { kNo, kSoFar, kYes };

// Whether `text` is `first`, any spaces, and one of `seconds`.
TagMatch match_tags(std::string_view text, std::string_view first, std::initializer_list<std::string_view> seconds) {
  if (!text.starts_with(first)) return first.starts_with(text) ? TagMatch::kSoFar : TagMatch::kNo;
  text = trim_start(text.substr(first.size()));
  for (const std::string_view second : seconds) {
    if (second.starts_with(text)) return text == second ? TagMatch::kYes : TagMatch::kSoFar;
  }
  return TagMatch::kNo;
}

// The NAME of <function=NAME>, which some models put in quotes.
std::string_view name_in_tag(std::string_view tag) {
  tag.remove_prefix(tag.find('=') + 1);
  tag = trim(tag.substr(0, tag.size() - 1));
  return tag.size() >= 2 && tag.front() == '"' && tag.back() == '"' ? tag.substr(1, tag.size() - 2) : tag;
}

class XmlCallReader final : public CallReader {
 public:
  explicit XmlCallReader(ArgumentWriter& writer) : writer_(writer) {}

  Progress push(std::string_view character) override {
    held_ += character;
    if (!writer_.in_call()) return read_function_tag();
    return in_value_ ? read_value() : read_between_values();
  }

  bool finish() override {
    if (!in_value_) return !held_.starts_with(kParameterOpen);
    const std::string_view tags = trim_start(held_);
    if (!tags.starts_with(kParameterClose) && !tags.starts_with(kFunctionClose)) return false;
    writer_.end_value();
    return true;
  }

 private:
  Progress read_function_tag() {
    if (kFunctionOpen.starts_with(held_)) return Progress::kReading;
    if (!held_.starts_with(kFunctionOpen) || held_.back() == '\n' || held_.size() > kMostNameBytes) {
      return Progress::kNotACall;
    }
    if (held_.back() != '>') return Progress::kReading;
    if (name_in_tag(held_).empty()) return Progress::kNotACall;
    writer_.start_call(name_in_tag(held_));
    held_.clear();
    return Progress::kReading;
  }

  // Anything that is no tag is passed over.
  Progress read_between_values() {
    if (held_ == kFunctionClose) return Progress::kWhole;
    if (held_ == kToolCallClose) return Progress::kClosed;
    if (!held_.starts_with(kParameterOpen)) {
      held_.erase(0, held_.rfind('<'));
    } else if (held_.back() == '>') {
      writer_.start_value(name_in_tag(held_), ArgumentWriter::Source::kBare);
      held_.clear();
      in_value_ = true;
      at_value_start_ = true;
    }
    return Progress::kReading;
  }

  // A value may itself hold </parameter>, so that tag ends it only before another tag of the call. A model that forgets
  // the last </parameter> still ends its value with the call.
  static TagMatch match_value_end(std::string_view text) {
    if (text.starts_with('\n')) text.remove_prefix(1);
    return std::max(match_tags(text, kParameterClose, {kParameterOpen, kFunctionClose, kToolCallClose}),
                    match_tags(text, kFunctionClose, {kToolCallClose}));
  }

  Progress read_value() {
    if (std::exchange(at_value_start_, false) && held_ == "\n") held_.clear();
    TagMatch match = TagMatch::kNo;
    size_t start = 0;
    while ((match = match_value_end(std::string_view(held_).substr(start))) == TagMatch::kNo) ++start;
    writer_.append(std::string_view(held_).substr(0, start));
    held_.erase(0, start);
    if (match != TagMatch::kYes) return Progress::kReading;
    writer_.end_value();
    in_value_ = false;
    held_.erase(0, held_.rfind('<'));
    return read_between_values();
  }

  ArgumentWriter& writer_;
  std::string held_;
  bool in_value_ = false;
  bool at_value_start_ = false;
};

}  // namespace

std::unique_ptr<CallReader> make_xml_call_reader(ArgumentWriter& writer) {
  return std::make_unique<XmlCallReader>(writer);
}

}  // namespace lockstep
