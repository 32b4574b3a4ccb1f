#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply/argument_writer.h"
#include "text/reply/call_reader.h"
#include "text/reply/reply_parser.h"

namespace lockstep {

// Knows whether the text so far ends inside Markdown code: a fenced block, or backticks on the last line.
class CodeTracker {
 public:
  void push(std::string_view text);
  [[nodiscard]] bool in_code() const;

 private:
  void end_line();

  std::string line_;
  std::string fence_;  // that opened the block
};

// Finds tool calls in text, in either form. Tags count however they were cut into tokens, since a grammar may spell
// them out; a tag in code, or one that no call follows, is text.
class CallScanner {
 public:
  explicit CallScanner(const ParameterTypes& types) : writer_(types, events_) {}
  CallScanner(const CallScanner&) = delete;
  CallScanner& operator=(const CallScanner&) = delete;

  void push(std::string_view character);
  // `cut`: a limit ended the text, so an open call stays open.
  void finish(bool cut);

  // The events since the last call; text is kContent. They are not numbered.
  std::vector<ReplyEvent> take_events();
  // How much of the text's end has given no event yet, outside a call.
  [[nodiscard]] size_t held_bytes() const { return held_.size(); }

 private:
  enum class Place { kText, kCall, kAfterCall };

  void read_text();
  void read_call(std::string_view character);
  void read_after_call();
  void end_call();
  void release(size_t size);
  void read_held_again();

  std::vector<ReplyEvent> events_;
  ArgumentWriter writer_;
  std::unique_ptr<CallReader> reader_;
  CodeTracker code_;
  Place place_ = Place::kText;
  std::string held_;
};

}  // namespace lockstep
