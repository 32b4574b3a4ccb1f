// What every API dialect translates its request to. JSON travels as text, which keeps key order and number spelling.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "media/picture.h"

namespace lockstep {

struct Tool {
  std::string name;
  std::string description;  // left out of the prompt when empty
  std::string parameters;   // a JSON schema; left out of the prompt when empty
};

struct ToolCall {
  std::string id;
  std::string name;
  std::string arguments;  // meant to be a JSON object; anything else is rendered as well as it can be
};

enum class Role {
  kSystem,  // `developer` too
  kUser,
  kAssistant,
  kTool,
};

struct Message {
  Role role = Role::kUser;
  std::string content;               // of kUser and kTool, it may hold the marks of sight_marks.h
  std::string reasoning;             // kAssistant
  std::vector<ToolCall> tool_calls;  // kAssistant
  std::string tool_call_id;          // kTool
  std::string name;                  // of the speaker or the tool, for the templates that show it
};

struct Conversation {
  std::vector<Message> messages;  // as the client sent them, in any order
  std::vector<Tool> tools;
  std::vector<SightPtr> sights;  // that the marks stand for
  // Empty leaves it to `effort`, and failing that to the template.
  std::optional<bool> thinking;
  // Any word. `none` and `off` turn thinking off; `minimal`, `low`, `medium`, `high`, `xhigh` and `max` turn it on at
  // the nearest level that the template takes.
  std::string effort;
  // chat_template_kwargs: a JSON object of further variables, or empty. Its `enable_thinking` and `reasoning_effort`
  // count where the two fields above are empty.
  std::string template_arguments;
  bool add_generation_prompt = true;
  // The reply goes on from the end of the last message's content, in place of a generation prompt.
  bool continue_final_message = false;
};

// What stands between <tool_call> and </tool_call>.
enum class CallForm {
  kXml,   // <function=NAME> and <parameter=KEY> tags
  kJson,  // {"name": NAME, "arguments": {...}}
};

// How a template that has no <tool_call> spells a call: OPEN{"name": NAME, "KEY": {...}}CLOSE, less special tokens.
struct OwnCallFormat {
  std::string open;
  std::string close;
  std::string arguments_key = "parameters";
};

}  // namespace lockstep
