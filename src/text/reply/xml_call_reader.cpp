// <function=NAME>, then <parameter=KEY>VALUE</parameter> for each argument, then </function>.
#include <algorithm>
#include <set>
#include <utility>

#include "text/reply/call_reader.h"
#include "text/tags.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

constexpr std::string_view kParameterCloseCut = kParameterClose.substr(0, kParameterClose.size() - 1);
// As a model writes them whose prompt quotes another maker's calls.
constexpr std::string_view kNamedFunctionOpen = "<function name=";
constexpr std::string_view kNamedParameterOpen = "<parameter name=";

enum class TagMatch { kNo, kSoFar, kYes };

TagMatch match_any(std::string_view text, std::initializer_list<std::string_view> tags) {
  for (const std::string_view tag : tags) {
    if (tag.starts_with(text)) return text == tag ? TagMatch::kYes : TagMatch::kSoFar;
  }
  return TagMatch::kNo;
}

// Whether `text` is `first`, any spaces, and one of `seconds`.
TagMatch match_tags(std::string_view text, std::string_view first, std::initializer_list<std::string_view> seconds) {
  if (!text.starts_with(first)) return first.starts_with(text) ? TagMatch::kSoFar : TagMatch::kNo;
  return match_any(trim_start(text.substr(first.size())), seconds);
}

std::string_view past_line_break(std::string_view text) { return text.substr(text.starts_with('\n') ? 1 : 0); }

// A value may itself hold </parameter>, so that tag ends it only before another tag of a call. A model that forgets the
// last </parameter> still ends its value with the call. `opener` is the tag that opened the value.
TagMatch match_closing_tags(std::string_view text, std::string_view opener) {
  text = past_line_break(text);
  const auto after_value = {kParameterOpen, opener, kFunctionClose, kToolCallClose, kToolCallOpen, kFunctionOpen};
  return std::max({match_tags(text, kParameterClose, after_value), match_tags(text, kParameterCloseCut, after_value),
                   match_tags(text, kFunctionClose, {kToolCallClose, kToolCallOpen, kFunctionOpen})});
}

class XmlCallReader final : public CallReader {
 public:
  explicit XmlCallReader(ArgumentWriter& writer) : writer_(writer) {}

  Progress push(std::string_view character) override {
    if (json_) return read_json_arguments(character);
    held_ += character;
    switch (place_) {
      case Place::kFunctionTag:
        return read_function_tag();
      case Place::kBetweenValues:
        return read_between_values();
      case Place::kValue:
        return read_value();
      case Place::kDoubtfulValue:
        break;
    }
    return read_doubtful_value();
  }

  bool finish() override {
    if (json_) return json_->finish();
    if (place_ == Place::kDoubtfulValue && !ends_with_closing_tag()) {
      if (doubt_starts_with_markup()) {
        writer_.end_value();
        return true;
      }
      writer_.stream_as_string();
      pass_on(held_.size());
      return false;
    }
    if (place_ == Place::kValue) {
      // Text that just stops may be half of a file. Any other value shows by itself whether it is whole.
      const std::string_view tags = trim_start(held_);
      if (!tags.starts_with(kParameterCloseCut) && !tags.starts_with(kFunctionClose) && writer_.may_be_string()) {
        return false;
      }
    }
    if (place_ != Place::kBetweenValues) writer_.end_value();
    const bool is_in_key = place_ == Place::kBetweenValues && holds_key();
    held_.clear();
    return !is_in_key;
  }

  [[nodiscard]] std::string unread() const override { return json_ ? json_->unread() : held_; }

 private:
  enum class Place {
    kFunctionTag,
    kBetweenValues,
    kValue,
    // A value has met <tool_call> or </tool_call>. It is either text about calls, or a call that lacks its closing
    // tags. All from there on is held until the value's own end shows, or the reply's.
    kDoubtfulValue,
  };

  Progress read_function_tag() {
    if (match_any(held_, {kFunctionOpen, kNamedFunctionOpen}) != TagMatch::kNo) return Progress::kReading;
    const bool is_tag = held_.starts_with(kFunctionOpen) || held_.starts_with(kNamedFunctionOpen);
    if (!is_tag || held_.size() > kMostNameBytes) return Progress::kNotACall;
    const char last = held_.back();
    if (last != '>' && last != '\n' && last != '<') return Progress::kReading;
    const std::string_view name = name_in(held_);
    if (name.empty() || (last != '>' && !writer_.types().offers(name))) return Progress::kNotACall;
    writer_.start_call(name);
    held_ = last == '<' ? "<" : "";
    place_ = Place::kBetweenValues;
    return Progress::kReading;
  }

  // `tag` ends with the character after the name.
  static std::string_view name_in(std::string_view tag) {
    tag.remove_prefix(tag.find('=') + 1);
    return bare_name(tag.substr(0, tag.size() - 1));
  }

  [[nodiscard]] bool holds_key() const {
    return held_.starts_with(kParameterOpen) || held_.starts_with(kNamedParameterOpen);
  }

  // Anything that is no tag is passed over.
  Progress read_between_values() {
    if (holds_key()) return read_key();
    if (held_ == "{" && keys_.empty() && !std::exchange(has_had_json_, true)) {
      json_ = make_json_arguments_reader(writer_);
      return read_json_arguments(std::exchange(held_, {}));
    }
    if (held_ == kFunctionClose) held_.clear();
    if (held_.empty() || held_ == kToolCallClose || held_ == kToolCallOpen || held_ == kFunctionOpen) {
      return Progress::kEnded;
    }
    held_.erase(0, held_.rfind('<'));
    return Progress::kReading;
  }

  // <function=NAME>{...}</function>, as Llama 3.1 is asked to write.
  Progress read_json_arguments(std::string_view character) {
    if (json_->push(character) == Progress::kReading) return Progress::kReading;
    const std::string rest = std::exchange(json_, nullptr)->unread();
    Progress progress = Progress::kReading;
    for_each_character(rest, [&](std::string_view next) { progress = push(next); });
    return progress;
  }

  // A tag that lacks its bracket ends with its line. One that runs into its value or the next tag is left out.
  Progress read_key() {
    opener_ = held_.starts_with(kParameterOpen) ? kParameterOpen : kNamedParameterOpen;
    const std::string_view written = std::string_view(held_).substr(opener_.size());
    if (written.ends_with('<') && !writer_.types().has_parameter_starting(writer_.name(), written)) {
      held_ = "<";
    } else if (written.ends_with('\n') && trim(written).find_first_of(" =:") != std::string_view::npos &&
               !writer_.types().has_parameter(writer_.name(), std::string(name_in(held_)))) {
      held_.clear();
    } else if (written.ends_with('>') || (written.ends_with('\n') && !trim(written).empty())) {
      skipped_ = written.ends_with('>') ? "\n" : ">\n";
      writer_.start_value(*keys_.emplace(name_in(held_)).first, ArgumentWriter::Source::kBare);
      held_.clear();
      has_text_ = false;
      place_ = Place::kValue;
    }
    return Progress::kReading;
  }

  // A line that opens another of the tool's parameters ends the value before it.
  [[nodiscard]] TagMatch match_next_parameter(std::string_view text) const {
    if (!text.starts_with('\n') && (has_text_ || text.size() < held_.size())) return TagMatch::kNo;
    text = past_line_break(text);
    if (!text.starts_with(kParameterOpen)) return kParameterOpen.starts_with(text) ? TagMatch::kSoFar : TagMatch::kNo;
    const ParameterTypes& types = writer_.types();
    const std::string_view key = text.substr(kParameterOpen.size());
    if (!key.ends_with('>')) {
      return types.has_parameter_starting(writer_.name(), key) ? TagMatch::kSoFar : TagMatch::kNo;
    }
    const std::string name(key.substr(0, key.size() - 1));
    return types.has_parameter(writer_.name(), name) && !keys_.contains(name) ? TagMatch::kYes : TagMatch::kNo;
  }

  Progress read_value() {
    const bool is_skipped = !skipped_.empty() && held_ == skipped_.substr(0, 1);
    skipped_ = is_skipped ? skipped_.substr(1) : "";
    if (is_skipped) held_.clear();
    TagMatch end = TagMatch::kNo;
    TagMatch doubt = TagMatch::kNo;
    std::string_view rest = held_;
    for (;; rest.remove_prefix(1)) {
      end = std::max(match_closing_tags(rest, opener_), match_next_parameter(rest));
      doubt = match_any(past_line_break(rest), {kToolCallOpen, kToolCallClose});
      if (end != TagMatch::kNo || doubt != TagMatch::kNo) break;
    }
    pass_on(held_.size() - rest.size());
    if (doubt == TagMatch::kYes) place_ = Place::kDoubtfulValue;
    return end == TagMatch::kYes ? end_value() : Progress::kReading;
  }

  Progress read_doubtful_value() {
    if (held_.back() != '>' && held_.back() != '=') return Progress::kReading;
    const size_t start = last_two_tags();
    const std::string_view tags = past_line_break(std::string_view(held_).substr(start));
    if (opens_call(tags)) {
      if (!std::exchange(in_other_call_, true)) return Progress::kReading;
      writer_.end_value();
      return Progress::kEnded;
    }
    if (in_other_call_) {
      in_other_call_ = !tags.ends_with(kToolCallClose);
      return Progress::kReading;
    }
    if (match_closing_tags(tags, opener_) != TagMatch::kYes) return Progress::kReading;
    pass_on(start);
    return end_value();
  }

  // Where they start in what is held, with the line break before them.
  [[nodiscard]] size_t last_two_tags() const {
    const size_t last = held_.rfind('<');
    const size_t before = last == 0 ? std::string::npos : held_.rfind('<', last - 1);
    if (before == std::string::npos) return last;
    return before > 0 && held_[before - 1] == '\n' ? before - 1 : before;
  }

  [[nodiscard]] bool opens_call(std::string_view tags) const {
    const size_t end = tags.find('>');
    if (!tags.starts_with(kFunctionOpen) || end == std::string_view::npos) return false;
    const bool follows_a_call = past_line_break(held_).starts_with(kToolCallClose);
    return (follows_a_call || writer_.types().offers(name_in(tags.substr(0, end + 1)))) &&
           match_any(trim_start(tags.substr(end + 1)), {kParameterOpen, kFunctionClose}) == TagMatch::kYes;
  }

  // The end of a call or the start of one, as against a tag that is only mentioned.
  [[nodiscard]] bool doubt_starts_with_markup() const {
    const std::string_view text = past_line_break(held_);
    if (text.starts_with(kToolCallClose)) return true;
    const std::string_view next = trim_start(text.substr(kToolCallOpen.size()));
    return next.starts_with(kFunctionOpen) || next.starts_with('{');
  }

  // Whether a doubtful value has come to its own </parameter>, and nothing more. If so, it is passed on.
  bool ends_with_closing_tag() {
    std::string_view text = trim_end(held_);
    if (in_other_call_ || !text.ends_with(kParameterClose)) return false;
    text.remove_suffix(kParameterClose.size());
    pass_on(text.size() - (text.ends_with('\n') ? 1 : 0));
    return true;
  }

  void pass_on(size_t size) {
    writer_.append(std::string_view(held_).substr(0, size));
    held_.erase(0, size);
    has_text_ = has_text_ || size > 0;
  }

  // The last tag that is held belongs to what follows.
  Progress end_value() {
    writer_.end_value();
    place_ = Place::kBetweenValues;
    held_.erase(0, held_.rfind('<'));
    return read_between_values();
  }

  ArgumentWriter& writer_;
  Place place_ = Place::kFunctionTag;
  std::string held_;
  std::string_view opener_ = kParameterOpen;
  std::string_view skipped_;  // what may still stand between a key and its value
  bool has_text_ = false;     // the open value
  std::set<std::string> keys_;
  bool in_other_call_ = false;  // whose closing tags are not the doubtful value's
  std::unique_ptr<CallReader> json_;
  bool has_had_json_ = false;
};

}  // namespace

std::string_view bare_name(std::string_view name) {
  name = trim(name);
  return name.size() >= 2 && name.front() == '"' && name.back() == '"' ? name.substr(1, name.size() - 2) : name;
}

std::unique_ptr<CallReader> make_xml_call_reader(ArgumentWriter& writer) {
  return std::make_unique<XmlCallReader>(writer);
}

}  // namespace lockstep
