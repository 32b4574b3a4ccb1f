#include "text/reply/reply_parser.h"

#include <algorithm>
#include <utility>

#include "text/reply/call_scanner.h"
#include "text/tags.h"

namespace lockstep {
namespace {

using EventKind = ReplyEvent::Kind;

bool is_blank(const ReplyEvent& event) { return event.kind == EventKind::kContent && trim(event.text).empty(); }

// The text of the reasoning, less the line breaks next to its tags. Models sometimes make their calls here and then end
// with no answer, so calls are noted, and those at the very end are held back until it is known what they are.
class ReasoningReader {
 public:
  explicit ReasoningReader(const ParameterTypes* types) : types_(types) {
    if (types != nullptr) scanner_.emplace(*types);
  }

  // Returns the text that is surely reasoning.
  std::string push(std::string_view character) {
    if (!started_ && character == "\n") return {};
    started_ = true;
    held_ += character;
    if (scanner_) {
      scanner_->push(character);
      note_events();
    }
    return ends_with_calls_ ? std::string() : release(held_.size() - (scanner_ ? scanner_->held_bytes() : 0));
  }

  // The reasoning is over. Returns what is left of it, unless calls end it.
  std::string close(bool cut) {
    if (scanner_) {
      scanner_->finish(cut);
      note_events();
    }
    if (!calls_.empty() && calls_.back().kind != EventKind::kCallEnd) calls_.clear();
    if (cut) return std::exchange(held_, {});
    return ends_with_calls_ && !calls_.empty() ? std::string() : release(held_.size());
  }

  // A call's last tag may be missing, which only the end of the text shows. So what is held is read again, to its end.
  [[nodiscard]] bool ends_with_calls() const {
    ReasoningReader trial(types_);
    for_each_character(held_, [&](std::string_view character) { trial.push(character); });
    trial.close(false);
    return trial.ends_with_calls_ && !trial.calls_.empty();
  }

  // After close, one of these: the calls were only thought about, or they are the reply.
  std::string take_calls_as_text() {
    calls_.clear();
    return release(held_.size());
  }
  std::vector<ReplyEvent> take_calls() {
    held_.clear();
    return std::exchange(calls_, {});
  }

 private:
  void note_events() {
    for (ReplyEvent& event : scanner_->take_events()) {
      if (event.kind == EventKind::kContent) {
        ends_with_calls_ = ends_with_calls_ && is_blank(event);
        continue;
      }
      if (!std::exchange(ends_with_calls_, true)) calls_.clear();
      calls_.push_back(std::move(event));
    }
  }

  std::string release(size_t size) {
    size = std::string_view(held_).substr(0, size).find_last_not_of('\n') + 1;
    std::string text = held_.substr(0, size);
    held_.erase(0, size);
    return text;
  }

  const ParameterTypes* types_;
  std::optional<CallScanner> scanner_;
  std::string held_;
  std::vector<ReplyEvent> calls_;  // the last run of them
  bool ends_with_calls_ = false;
  bool started_ = false;
};

}  // namespace

// Reads a character at a time, so how text is cut into tokens matters only for the two tags of the reasoning.
class ReplyParser::Machine {
 public:
  Machine(const Tokenizer& tokenizer, const ReplyOptions& options)
      : tokenizer_(tokenizer),
        think_open_(options.may_open_reasoning ? tokenizer.find(kThinkOpen) : std::nullopt),
        think_close_(tokenizer.find(kThinkClose)),
        skips_special_(options.skip_special_tokens),
        single_call_(options.single_call),
        types_(options.tools),
        reasoning_(options.tools.empty() ? nullptr : &types_),
        stops_(options.stop),
        in_reasoning_(options.in_reasoning) {
    if (!options.tools.empty()) calls_.emplace(types_, options.own_calls);
  }

  bool push(Token token) {
    if (done_) return false;
    const bool opens = std::exchange(at_start_, false) && token == think_open_;
    in_reasoning_ = in_reasoning_ || opens;
    if (in_reasoning_) ++reply_.reasoning_tokens;
    if (in_reasoning_ && token == think_close_) {
      close_reasoning(false);
    } else if (!opens && !is_skipped(token)) {
      read(utf8_.push(tokenizer_.bytes(token)));
    }
    return !done_;
  }

  void finish(bool cut) {
    const bool was_in_reasoning = in_reasoning_;
    if (in_reasoning_) close_reasoning(cut);
    in_reasoning_ = false;
    read(utf8_.finish());
    if (awaits_answer_ && cut) emit(EventKind::kReasoning, reasoning_.take_calls_as_text());
    if (awaits_answer_) take_answer_events(reasoning_.take_calls());
    if (calls_ && !done_) {
      calls_->finish(cut);
      take_answer_events(calls_->take_events());
    }
    if (!done_) emit_content(stops_.flush());
    if (!after_call_) emit(EventKind::kContent, std::exchange(spaces_, {}));
    in_reasoning_ = was_in_reasoning;
    done_ = true;
  }

  std::vector<ReplyEvent> take_events() { return std::exchange(events_, {}); }
  [[nodiscard]] const Reply& reply() const { return reply_; }
  [[nodiscard]] bool in_reasoning() const { return in_reasoning_; }
  [[nodiscard]] bool reasoning_ends_with_calls() const { return reasoning_.ends_with_calls(); }

 private:
  [[nodiscard]] bool is_skipped(Token token) const {
    if (!skips_special_ || !tokenizer_.is_special(token)) return false;
    return !calls_ || (tokenizer_.bytes(token) != kToolCallOpen && tokenizer_.bytes(token) != kToolCallClose);
  }

  void close_reasoning(bool cut) {
    read(utf8_.finish());
    emit(EventKind::kReasoning, reasoning_.close(cut));
    in_reasoning_ = false;
    awaits_answer_ = true;
  }

  void read(std::string_view text) {
    for_each_character(text, [&](std::string_view character) {
      if (in_reasoning_) {
        emit(EventKind::kReasoning, reasoning_.push(character));
      } else if (!done_) {
        read_answer(character);
      }
    });
  }

  void read_answer(std::string_view character) {
    if (awaits_answer_) {
      if (character == "\n" && !answer_started_) return;
      answer_started_ = true;
      awaits_answer_ = trim(character).empty();
      if (!awaits_answer_) emit(EventKind::kReasoning, reasoning_.take_calls_as_text());
    }
    if (!calls_) return take_text(character);
    calls_->push(character);
    take_answer_events(calls_->take_events());
  }

  void take_answer_events(const std::vector<ReplyEvent>& events) {
    for (const ReplyEvent& event : events) {
      if (done_) return;
      if (event.kind == EventKind::kContent) {
        if (!after_call_ || !is_blank(event)) take_text(event.text);
        continue;
      }
      if (event.kind == EventKind::kCallStart) {
        emit_content(stops_.flush());
        after_call_ = true;
        if (reply_.content.empty()) spaces_.clear();
      }
      emit(event.kind, event.text);
      done_ = single_call_ && event.kind == EventKind::kCallEnd;
    }
  }

  void take_text(std::string_view text) {
    after_call_ = false;
    emit_content(stops_.push(text));
    reply_.stop = stops_.match();
    done_ = reply_.stop.has_value();
  }

  // Spaces before a call belong to the call's markup, so they wait for the next text.
  void emit_content(std::string_view text) {
    const size_t size = calls_ ? trim_end(text).size() : text.size();
    if (size > 0) emit(EventKind::kContent, std::exchange(spaces_, {}).append(text.substr(0, size)));
    spaces_ += text.substr(size);
  }

  void emit(EventKind kind, const std::string& text) {
    if (text.empty() && kind != EventKind::kCallEnd) return;
    if (kind == EventKind::kReasoning) reply_.reasoning += text;
    if (kind == EventKind::kContent) reply_.content += text;
    if (kind == EventKind::kCallStart) reply_.tool_calls.push_back({.name = text});
    if (kind == EventKind::kCallArguments) reply_.tool_calls.back().arguments += text;
    if (kind == EventKind::kCallStart || kind == EventKind::kCallEnd) reply_.call_cut = kind == EventKind::kCallStart;

    if (!events_.empty() && events_.back().kind == kind) {
      events_.back().text += text;
    } else {
      events_.push_back({kind, text, std::max(static_cast<int>(reply_.tool_calls.size()) - 1, 0)});
    }
  }

  const Tokenizer& tokenizer_;
  std::optional<Token> think_open_;
  std::optional<Token> think_close_;
  bool skips_special_;
  bool single_call_;

  ParameterTypes types_;
  Utf8Stream utf8_;
  ReasoningReader reasoning_;
  std::optional<CallScanner> calls_;
  StopMatcher stops_;
  std::string spaces_;

  bool at_start_ = true;
  bool in_reasoning_;
  bool awaits_answer_ = false;  // there has been reasoning, and only spaces since
  bool answer_started_ = false;
  bool after_call_ = false;  // and no text since
  bool done_ = false;

  Reply reply_;
  std::vector<ReplyEvent> events_;
};

ReplyParser::ReplyParser(const Tokenizer& tokenizer, const ReplyOptions& options)
    : machine_(std::make_unique<Machine>(tokenizer, options)) {}
ReplyParser::ReplyParser(ReplyParser&&) noexcept = default;
ReplyParser& ReplyParser::operator=(ReplyParser&&) noexcept = default;
ReplyParser::~ReplyParser() = default;

bool ReplyParser::push(Token token) { return machine_->push(token); }
void ReplyParser::finish(bool cut) { machine_->finish(cut); }
std::vector<ReplyEvent> ReplyParser::take_events() { return machine_->take_events(); }
const Reply& ReplyParser::reply() const { return machine_->reply(); }
bool ReplyParser::in_reasoning() const { return machine_->in_reasoning(); }
bool ReplyParser::reasoning_ends_with_calls() const { return machine_->reasoning_ends_with_calls(); }

}  // namespace lockstep
