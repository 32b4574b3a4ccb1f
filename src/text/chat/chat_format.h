#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/numbers.h"
#include "text/chat/conversation.h"
#include "text/tokenizer/tokenizer.h"

namespace lockstep {

struct ChatPrompt {
  std::vector<Token> tokens;
  std::vector<int> boundaries;  // rising prompt lengths at which a turn ends and another starts
  bool in_reasoning = false;    // it ends inside <think>, so the reply has no opening tag
};

// A checkpoint's chat template, and what it was found to accept. Every function may be called from any thread.
class ChatFormat {
 public:
  // `source` is chat_template.jinja; if it is empty, the template of tokenizer_config.json is taken. With neither, or
  // with one that does not parse, prompt() throws that reason: raw completions need no template. The tokenizer must
  // outlive the format.
  ChatFormat(const Tokenizer& tokenizer, std::string_view source);
  ChatFormat(ChatFormat&&) noexcept;
  ChatFormat& operator=(ChatFormat&&) noexcept;
  ~ChatFormat();

  // Fits the history to the template first. Throws an Error, which is the request's fault, if there are no messages
  // or the template raises.
  [[nodiscard]] ChatPrompt prompt(const Conversation& conversation) const;
  // The text of that prompt.
  [[nodiscard]] std::string text(const Conversation& conversation) const;

  [[nodiscard]] const std::string& problem() const;  // why no conversation can be served; empty if they can
  [[nodiscard]] bool can_think() const;
  // A template that knows no <tool_call> is given the tools in its system turn, and asked for the JSON form.
  [[nodiscard]] CallForm call_form() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace lockstep
