#include "server/api/responses/response_input.h"

#include "server/api/conversation/thinking.h"
#include "server/api/conversation/turns.h"

namespace lockstep {
namespace {

// A reply comes back as several items, which are one turn. Reasoning starts a new one.
Message& assistant_turn(ChatInput& chat, bool starts_turn) {
  std::vector<Message>& messages = chat.conversation.messages;
  if (messages.empty() || messages.back().role != Role::kAssistant) return chat.add_message(Role::kAssistant);
  const bool has_answer = !messages.back().content.empty() || !messages.back().tool_calls.empty();
  return starts_turn && has_answer ? chat.add_message(Role::kAssistant) : messages.back();
}

std::string reasoning_of_item(const Field& item) {
  const auto joined = [](const Field& parts, bool are_paragraphs) {
    std::string text;
    for (const Field& part : parts.is_list() ? parts.items() : std::vector{parts}) {
      const std::string piece = (part.is_object() ? part["text"] : part).any_text();
      if (are_paragraphs) {
        append_part(text, piece);
      } else {
        text += piece;
      }
    }
    return text;
  };
  std::string text = joined(item["content"], false);
  if (text.empty()) text = unsealed_reasoning(item["encrypted_content"].any_text());
  return text.empty() ? joined(item["summary"], true) : text;
}

std::string call_id_of_item(const Field& item) { return item["call_id"].otherwise(item["id"]).any_text(); }

// Built-in tools, such as local_shell_call, are shown as functions of that name.
ToolCall call_of_item(const Field& item, const std::string& type) {
  ToolCall call{.id = call_id_of_item(item), .name = flat_tool_name(item)};
  if (call.name.empty()) call.name = type.substr(0, type.size() - std::string_view("_call").size());
  call.arguments = item["arguments"].otherwise(item["action"]).otherwise(item["operation"]).any_text();
  for (const char* key : {"input", "queries", "code", "revised_prompt"}) {
    if (item[key] && call.arguments.empty())
      call.arguments = Json::object({{key, Json::verbatim(item[key].json())}}).text();
  }
  return call;
}

void add_item_result(const Field& item, std::string text, ChatInput& chat) {
  Message& result = chat.add_message(Role::kTool);
  result.tool_call_id = call_id_of_item(item);
  result.content = std::move(text);
}

// The item of a tool that another server ran holds its result too.
void read_call_item(const Field& item, const std::string& type, ChatInput& chat) {
  assistant_turn(chat, false).tool_calls.push_back(call_of_item(item, type));
  if (item["call_id"] || type == "function_call" || type == "custom_tool_call" || type == "tool_search_call") return;
  const Field result = item["output"].otherwise(item["outputs"]).otherwise(item["results"]).otherwise(item["error"]);
  const bool is_image = type == "image_generation_call";
  add_item_result(item, is_image ? "[image left out]" : result.otherwise(item["status"]).any_text(), chat);
}

void read_message_item(const Field& item, ChatInput& chat) {
  const Role role = read_role(item);
  if (role != Role::kAssistant) return read_client_turn(item, role, chat);
  const std::vector<Message>& messages = chat.conversation.messages;
  assistant_turn(chat, !messages.empty() && !messages.back().content.empty() && messages.back().tool_calls.empty());
  read_assistant_turn(item, chat);
}

std::string type_of_item(const Field& item) {
  return item.require_object()["type"].text_or(item["role"] || !item["id"] ? "message" : "item_reference");
}

void read_input_item(const Field& item, ChatInput& chat) {
  const std::string type = type_of_item(item);
  if (type == "message") {
    read_message_item(item, chat);
  } else if (type == "reasoning") {
    assistant_turn(chat, true).reasoning += reasoning_of_item(item);
  } else if (type.ends_with("_call_output")) {
    const Field output = text_member(item, "output");
    add_item_result(
        item,
        read_content(type == "apply_patch_call_output" ? output.otherwise(item["status"]) : output, Role::kTool, chat),
        chat);
  } else if (type.ends_with("_call")) {
    read_call_item(item, type, chat);
  } else if (type == "tool_search_output") {
    add_item_result(item, chat.tools.load(item["tools"], false), chat);
  } else if (type == "additional_tools") {
    add_later_tools(item["tools"], chat);
  } else if (type == "agent_message") {
    read_client_turn(item, Role::kUser, chat);
  } else if (type.starts_with("compaction")) {
    item.refuse(
        fmt::format("is a {}, which only the server that makes them can read: send the turns or a summary", type));
  } else {
    item["type"].expected("a message, reasoning, a call, its output or an item_reference");
  }
}

}  // namespace

ChatInput read_response_input(const Call& call) {
  const Field input = call.body["input"];
  ChatInput chat = begin_chat(call, "input", ToolStyle::kResponses);
  if (input.is_text()) chat.add_message(Role::kUser).content = input.text();
  size_t stored_bytes = 0;
  for (const Field& item : input.is_text() ? std::vector<Field>() : read_turns(input)) {
    if (type_of_item(item) != "item_reference") {
      read_input_item(item, chat);
      continue;
    }
    const std::string id = item["id"].text();
    const std::optional<std::string> stored = call.service.items.find(call.caller, id);
    if (!stored) {
      item.refuse(
          fmt::format("is an item_reference to '{}', which is not among the recent items that this server keeps: "
                      "send store: false, so that the client sends whole items",
                      valid_utf8(id.substr(0, 100))));
    }
    // A few bytes could otherwise name one large item again and again.
    stored_bytes += stored->size();
    if (stored_bytes > ItemStore::kDefaultRoomBytes) item.refuse("takes the items that are referred to past 64 MiB");
    const JsonDocument document(*stored);
    read_input_item(Field(document), chat);
  }
  end_chat(call.body, chat);
  return chat;
}

}  // namespace lockstep
