#pragma once

#include <memory>
#include <optional>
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
  std::vector<PlacedPicture> pictures;
  bool in_reasoning = false;  // it ends inside <think>, so the reply has no opening tag
};

// A checkpoint's chat template, and what it was found to accept. Every function may be called from any thread.
class ChatFormat {
 public:
  // `tool_source`, the template named `tool_use`, serves the conversations that have tools. With no template, or with
  // one that does not parse, prompt() throws that reason: raw completions need none. The tokenizer must outlive the
  // format.
  ChatFormat(const Tokenizer& tokenizer, std::string_view source, std::string_view tool_source = {});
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
  // A template that ignores `tools` is given them in its system turn, and asked for the JSON form.
  [[nodiscard]] CallForm call_form() const;
  // Set if the template shows tools and asks for calls without <tool_call>. It then takes the place of the form.
  [[nodiscard]] const std::optional<OwnCallFormat>& own_call_format() const;

 private:
  struct Parts;
  [[nodiscard]] const Parts& parts_for(bool has_tools) const;

  std::unique_ptr<Parts> parts_;
  std::unique_ptr<Parts> tool_parts_;  // may be null
};

}  // namespace lockstep
