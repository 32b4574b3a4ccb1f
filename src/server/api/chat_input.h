// What the three conversational dialects share, between their JSON and a job.
#pragma once

#include <optional>
#include <string>

#include "server/api/common_fields.h"
#include "server/api/conversation/tool_set.h"
#include "server/sights/sight_reader.h"

namespace lockstep {

struct ChatInput {
  std::string field;  // that holds the history
  Conversation conversation;
  ToolSet tools;
  std::optional<int> thinking_budget;
  bool hides_reasoning = false;

  // A user's message that no assistant's turn follows, and what it holds that the model cannot read.
  struct Attachment {
    Field part;
    std::string kind;
  };
  std::optional<Attachment> attachment;
  bool sees = false;
  std::vector<SightPart> sights;

  Message& add_message(Role role);
};

// A dialect reads its history between these two: the first reads the tools and the system prompt, and the second the
// settings that shape the prompt.
ChatInput begin_chat(const Call& call, const std::string& field, ToolStyle style);
void end_chat(const Field& body, ChatInput& chat);

// Throws an ApiError with the template's reason, or one that names the attachment.
ChatPrompt render_chat(const Call& call, ChatInput& chat, SightUse use = SightUse::kCounting);
// Gives the job its prompt, its grammar and what its reply's parser must know.
void prepare_chat(const Call& call, ChatInput& chat, Job& job);

}  // namespace lockstep
