#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply/argument_writer.h"
#include "text/reply/call_reader.h"
#include "text/reply/code_tracker.h"
#include "text/reply/reply_parser.h"
#include "text/reply/untagged_calls.h"

namespace lockstep {

// Finds tool calls in text, in either form. Tags count however they were cut into tokens, since a grammar may spell
// them out; a tag in code, or one that no call follows, is text. A call with no <tool_call> before it counts if it
// starts a line and names an offered tool.
class CallScanner {
 public:
  explicit CallScanner(const ParameterTypes& types, std::optional<OwnCallFormat> own_format = {})
      : types_(types), own_format_(std::move(own_format)), writer_(types, events_) {}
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
  enum class Place { kText, kUntaggedFunction, kUntaggedJson, kCall, kAfterCall };

  void read_text();
  void read_untagged_function();
  void settle_untagged_json(UntaggedCalls::Verdict verdict);
  void read_call(std::string_view character);
  void leave_call();
  void read_after_call();
  bool settle(bool cut);
  void end_call();
  void release(size_t size);
  void give_up();
  void read_again(const std::string& text);

  const ParameterTypes& types_;
  std::optional<OwnCallFormat> own_format_;
  std::vector<ReplyEvent> events_;
  ArgumentWriter writer_;
  std::unique_ptr<CallReader> reader_;
  std::optional<UntaggedCalls> untagged_;
  CodeTracker code_;
  Place place_ = Place::kText;
  std::string held_;
  std::string wrapping_;         // what stood between the open <tool_call> and its first call, less spaces
  bool at_start_ = true;         // only spaces have come
  bool may_be_untagged_ = true;  // not in text that was found to be no untagged call: that would take quadratic time
};

}  // namespace lockstep
