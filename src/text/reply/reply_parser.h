#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/numbers.h"
#include "text/chat/conversation.h"
#include "text/reply/stop_matcher.h"
#include "text/tokenizer/tokenizer.h"

namespace lockstep {

struct ReplyOptions {
  bool in_reasoning = false;        // ChatPrompt::in_reasoning
  bool may_open_reasoning = false;  // a <think> at the very start opens it: ChatFormat::can_think, in a chat
  std::vector<Tool> tools;          // with none, <tool_call> is text like any other
  bool single_call = false;         // the reply ends with its first call
  StopStrings stop;                 // looked for in the answer only, never in reasoning or calls
  bool skip_special_tokens = true;
  std::optional<OwnCallFormat> own_calls;  // ChatFormat::own_call_format
};

struct ReplyEvent {
  enum class Kind {
    kReasoning,
    kContent,        // may follow a call, too
    kCallStart,      // `text` is the tool's name
    kCallArguments,  // the next piece of the open call's JSON object
    kCallEnd,        // the object is whole; a call that is cut never gets this, nor its last brace
  };
  Kind kind = Kind::kContent;
  std::string text;  // valid UTF-8; empty only in kCallEnd
  int call = 0;      // which call of the reply, from 0
};

// Everything that the events have said so far. The calls have no ids.
struct Reply {
  std::string reasoning;
  std::string content;
  std::vector<ToolCall> tool_calls;
  bool call_cut = false;            // the last call has no end
  std::optional<std::string> stop;  // the stop string that ended the answer
  int reasoning_tokens = 0;         // with their tags
};

// Splits a reply into reasoning, answer and tool calls as its tokens come. The result does not depend on when events
// are taken. With default options it serves a raw completion: text and stop strings only.
class ReplyParser {
 public:
  // The tokenizer must outlive the parser.
  ReplyParser(const Tokenizer& tokenizer, const ReplyOptions& options);
  ReplyParser(ReplyParser&&) noexcept;
  ReplyParser& operator=(ReplyParser&&) noexcept;
  ~ReplyParser();

  // Takes each token but the one that ends the reply. False once a stop string, or the only call allowed, is complete.
  bool push(Token token);
  // Releases what was held back. `cut`: a limit ended the reply, not the model.
  void finish(bool cut);

  // The events since the last call, with neighbours of one kind joined.
  std::vector<ReplyEvent> take_events();
  [[nodiscard]] const Reply& reply() const;
  // True until the </think> token has been pushed.
  [[nodiscard]] bool in_reasoning() const;
  // Before any answer: whether the last thing in the reasoning would be a whole call, if the model ended here.
  [[nodiscard]] bool reasoning_ends_with_calls() const;

 private:
  class Machine;
  std::unique_ptr<Machine> machine_;
};

}  // namespace lockstep
