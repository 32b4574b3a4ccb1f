// {"name": NAME, "arguments": {...}}, in either order. `parameters` means `arguments`, and they may be in a string.
#include <charconv>
#include <utility>

#include "text/json_text.h"
#include "text/reply/call_reader.h"
#include "text/tags.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

// Undoes a JSON string's escapes as they come. One that JSON does not have, such as \d, stands for itself.
class StringDecoder {
 public:
  std::string push(std::string_view character) {
    if (escape_.empty() && character != "\\") return finish().append(character);
    escape_ += character;
    if (escape_.size() == 1) return {};
    if (escape_[1] != 'u') {
      const size_t named = std::string_view("\"'\\/bfnrt").find(escape_[1]);
      if (named != std::string_view::npos) escape_ = "\"'\\/\b\f\n\r\t"[named];
      return finish();
    }
    uint32_t code = 0;
    const char* end = escape_.data() + escape_.size();
    if (std::from_chars(escape_.data() + 2, end, code, 16).ptr != end) {
      escape_.resize(escape_.size() - character.size());
      std::string text = finish();
      return text += push(character);
    }
    return escape_.size() < 6 ? std::string() : take_code(code);
  }

  std::string finish() {
    std::string text;
    if (std::exchange(high_surrogate_, 0) != 0) append_utf8(text, kReplacement);
    return text += std::exchange(escape_, {});
  }

 private:
  static constexpr char32_t kReplacement = 0xFFFD;

  std::string take_code(uint32_t code) {
    escape_.clear();
    const bool is_low = code >= 0xDC00 && code <= 0xDFFF;
    if (is_low && high_surrogate_ != 0) {
      code = 0x10000 + ((std::exchange(high_surrogate_, 0) - 0xD800) << 10) + (code - 0xDC00);
    } else if (is_low) {
      code = kReplacement;
    }
    std::string text = finish();
    if (code >= 0xD800 && code < 0xDC00) {
      high_surrogate_ = code;
    } else {
      append_utf8(text, code);
    }
    return text;
  }

  std::string escape_;
  uint32_t high_surrogate_ = 0;
};

// Cuts one object into members. A string value is passed on decoded, any other as it is written.
class MemberReader {
 public:
  class Listener {
   public:
    virtual void start_member(const std::string& key, bool is_string) = 0;
    virtual void append_value(std::string_view text) = 0;
    virtual void end_member() = 0;

   protected:
    ~Listener() = default;
  };

  explicit MemberReader(Listener& listener) : listener_(listener) {}

  [[nodiscard]] bool is_closed() const { return place_ == Place::kClosed; }
  [[nodiscard]] bool is_broken() const { return place_ == Place::kBroken; }
  [[nodiscard]] bool in_string() const { return nesting_.in_string(); }
  [[nodiscard]] bool awaits_value() const { return place_ == Place::kBeforeValue; }

  void push(std::string_view character) {
    const char byte = character[0];
    if (place_ == Place::kKey || place_ == Place::kString) return read_string(character);
    if (place_ == Place::kLiteral) return read_literal(character);
    if (trim(character).empty() || place_ == Place::kClosed) return;
    const bool is_quote = byte == '"' || byte == '\'';
    if (place_ == Place::kOutside) {
      place_ = byte == '{' ? Place::kBetween : Place::kBroken;
    } else if (place_ == Place::kBetween && is_quote) {
      key_.clear();
      nesting_.push(byte);
      place_ = Place::kKey;
    } else if (place_ == Place::kBetween && byte != ',') {
      place_ = byte == '}' ? Place::kClosed : Place::kBroken;
    } else if (place_ == Place::kBeforeValue && byte != ':') {
      listener_.start_member(key_, is_quote);
      place_ = is_quote ? Place::kString : Place::kLiteral;
      is_quote ? nesting_.push(byte) : read_literal(character);
    }
  }

 private:
  enum class Place { kOutside, kBetween, kKey, kBeforeValue, kString, kLiteral, kClosed, kBroken };

  void read_string(std::string_view character) {
    nesting_.push(character[0]);
    const std::string text = nesting_.in_string() ? decoder_.push(character) : decoder_.finish();
    if (place_ == Place::kKey) {
      key_ += text;
      if (!nesting_.in_string()) place_ = Place::kBeforeValue;
      return;
    }
    listener_.append_value(text);
    if (!nesting_.in_string()) end_member();
  }

  void read_literal(std::string_view character) {
    const char byte = character[0];
    const bool was_at_top = nesting_.at_top();
    if (was_at_top && (byte == ',' || byte == '}' || byte == '<')) {
      end_member();
      return push(character);
    }
    nesting_.push(byte);
    listener_.append_value(character);
    if (!was_at_top && nesting_.at_top()) end_member();
  }

  void end_member() {
    place_ = Place::kBetween;
    listener_.end_member();
  }

  Listener& listener_;
  Place place_ = Place::kOutside;
  JsonNesting nesting_;
  StringDecoder decoder_;
  std::string key_;
};

class ArgumentListener final : public MemberReader::Listener {
 public:
  explicit ArgumentListener(ArgumentWriter& writer) : writer_(writer) {}

  void start_member(const std::string& key, bool is_string) override {
    writer_.start_value(key, is_string ? ArgumentWriter::Source::kQuoted : ArgumentWriter::Source::kLiteral);
    in_value = true;
  }
  void append_value(std::string_view text) override { writer_.append(text); }
  void end_member() override {
    writer_.end_value();
    in_value = false;
  }

  bool in_value = false;

 private:
  ArgumentWriter& writer_;
};

class JsonCallReader final : public CallReader, MemberReader::Listener {
 public:
  JsonCallReader(ArgumentWriter& writer, bool has_only_arguments)
      : writer_(writer), listener_(writer), outer_(has_only_arguments ? arguments_ : call_) {}

  Progress push(std::string_view character) override {
    held_ += character;
    while (!held_.empty()) {
      // A call's tags end it at any depth. JSON has no line breaks in its strings, so after one they do so there too.
      const bool starts_line = held_[0] == '\n';
      if (starts_line || !outer_.in_string()) {
        const std::string_view tag = std::string_view(held_).substr(starts_line ? 1 : 0);
        if (tag == kToolCallOpen || tag == kToolCallClose || (tag == kFunctionClose && !outer_.in_string())) {
          return end();
        }
        if (kToolCallOpen.starts_with(tag) || kToolCallClose.starts_with(tag) || kFunctionClose.starts_with(tag)) break;
      }
      const size_t size = first_character(held_).size_bytes;
      outer_.push(std::string_view(held_).substr(0, size));
      if (!outer_.is_broken()) held_.erase(0, size);
      if (outer_.is_closed() || outer_.is_broken()) return end();
    }
    return Progress::kReading;
  }

  bool finish() override {
    const auto is_unfinished = [](const MemberReader& reader) { return reader.in_string() || reader.awaits_value(); };
    if (!arguments_.is_closed() && (is_unfinished(arguments_) || is_unfinished(outer_))) return false;
    held_.clear();
    end();
    return true;
  }

  [[nodiscard]] std::string unread() const override { return held_; }

 private:
  enum class Member { kName, kArguments, kOther };

  // A value that is not whole is passed on as the text that it is.
  Progress end() {
    if (!writer_.in_call()) return Progress::kNotACall;
    if (listener_.in_value) listener_.end_member();
    return Progress::kEnded;
  }

  void start_member(const std::string& key, bool is_string) override {
    member_ = key == "arguments" || key == "parameters" ? Member::kArguments : Member::kOther;
    if (key == "name" && is_string && !writer_.in_call()) member_ = Member::kName;
  }

  void append_value(std::string_view text) override {
    if (member_ == Member::kName) name_ += text;
    if (member_ != Member::kArguments) return;
    unread_arguments_ += text;
    read_arguments();
  }

  void end_member() override {
    if (member_ != Member::kName || name_.empty()) return;
    writer_.start_call(name_);
    read_arguments();
  }

  // They wait for the name, which their types depend on.
  void read_arguments() {
    if (!writer_.in_call()) return;
    for_each_character(unread_arguments_, [&](std::string_view character) { arguments_.push(character); });
    unread_arguments_.clear();
  }

  ArgumentWriter& writer_;
  ArgumentListener listener_;
  MemberReader call_{*this};
  MemberReader arguments_{listener_};
  MemberReader& outer_;
  std::string held_;
  Member member_ = Member::kOther;
  std::string name_;
  std::string unread_arguments_;
};

}  // namespace

std::unique_ptr<CallReader> make_json_call_reader(ArgumentWriter& writer) {
  return std::make_unique<JsonCallReader>(writer, false);
}

std::unique_ptr<CallReader> make_json_arguments_reader(ArgumentWriter& writer) {
  return std::make_unique<JsonCallReader>(writer, true);
}

}  // namespace lockstep
