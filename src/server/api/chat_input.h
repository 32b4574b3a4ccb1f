// What the three conversational dialects share, between their JSON and a job.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/api/common_fields.h"

namespace lockstep {

enum class ToolUse { kAuto, kNever, kRequired };

struct ChatInput {
  std::string field;  // that holds the history
  Conversation conversation;
  std::vector<bool> strict;  // for each tool
  ToolUse tool_use = ToolUse::kAuto;
  std::vector<std::string> allowed_tools;  // empty for all
  bool single_call = false;
  std::optional<int> thinking_budget;

  // A user's message that no assistant's turn follows, and what it holds that the model cannot read.
  struct Attachment {
    Field part;
    std::string kind;
  };
  std::optional<Attachment> attachment;

  Message& add_message(Role role);
  // The text of a string or of a list of parts, in a message of `role`. Parts that are not text leave a note.
  std::string read_content(const Field& content, Role role);
  std::string read_part(const Field& part, Role role);

  void add_tool(const Field& where, Tool tool, bool is_strict);
  // Narrows the calls to this tool and those given before. `where` is refused if there is no such tool.
  void allow_tool(const Field& where, const std::string& name);
  // A call of that tool, and nothing else.
  void require_tool(const Field& where, const std::string& name);
  // Every spelling of thinking, its effort and its budget.
  void read_thinking(const Field& body);
};

// Refuses a role that no dialect knows.
Role read_role(const Field& turn);
// Whether an object among a message's parts is earlier reasoning, under any dialect's name for it.
bool is_reasoning_part(const Field& part);
// The history: a list that is not empty.
std::vector<Field> read_turns(const Field& history);
// A tool from an object with `name`, `description` and the schema under `schema_key`.
Tool read_tool(const Field& definition, std::string_view schema_key);
// "auto", "none" or "required".
ToolUse read_tool_use(const Field& mode);

// Throws an ApiError with the template's reason, or one that names the attachment.
ChatPrompt render_chat(const Service& service, ChatInput& chat);
// Gives the job its prompt, its grammar and what its reply's parser must know.
void prepare_chat(const Service& service, ChatInput& chat, AnswerFormat format, Job& job);

}  // namespace lockstep
