#include "server/api/conversation/turns.h"

#include <algorithm>

#include "server/api/conversation/thinking.h"
#include "text/chat/history.h"
#include "text/chat/sight_marks.h"

namespace lockstep {
namespace {

std::string type_of_part(const Field& part) { return part.is_object() ? part["type"].any_text() : ""; }

// What a part holds in place of text; empty for one that is not an attachment.
std::string attachment_kind(const Field& part) {
  std::string type = part["type"].any_text();
  if (type.empty() && !part.is_empty()) type = part.members().front().first;
  for (const char* kind : {"image", "audio", "video", "file", "document", "screenshot"}) {
    if (type.find(kind) != std::string::npos) return kind;
  }
  return type == "container_upload" ? "file" : "";
}

// A mark for what the model will see, and else a note.
std::string note_attachment(const Field& part, const std::string& kind, Role role, ChatInput& chat) {
  const bool is_video = kind == "video";
  if (chat.sees && (role == Role::kUser || role == Role::kTool) &&
      (is_video || kind == "image" || kind == "screenshot")) {
    if (const std::optional<SightPart> sight = find_sight(part, is_video)) {
      chat.sights.push_back(*sight);
      chat.conversation.sights.emplace_back();
      return SightMark{chat.sights.size() - 1, is_video}.text();
    }
  }
  if ((role == Role::kUser || role == Role::kSystem) && !chat.attachment) chat.attachment = {part, kind};
  return fmt::format("[{} left out]", kind);
}

bool is_reasoning_part(const Field& part) {
  const std::string type = type_of_part(part);
  return type.ends_with("thinking") || type.starts_with("reasoning");
}

// A part of no known type, less what only its maker can read.
std::string readable_json(const Field& part) {
  const auto is_opaque = [](const auto& member) {
    return member.first.starts_with("encrypted_") || member.first == "cache_control";
  };
  std::vector<std::pair<std::string, Field>> members = part.members();
  if (std::erase_if(members, is_opaque) == 0) return part.json();
  Json kept = Json::object();
  for (const auto& [key, value] : members) kept.set(key, value ? Json::verbatim(value.json()) : Json());
  return kept.text();
}

std::string read_text_document(const Field& document, Role role, ChatInput& chat) {
  const Field source = document["source"];
  std::string text = document["title"].any_text();
  append_paragraph(text, document["context"].any_text());
  append_paragraph(text, read_content(source["data"].otherwise(source["content"]), role, chat));
  return text;
}

std::string read_tool_change(const Field& part, ChatInput& chat) {
  const Field tool = part["tool"];
  if (part["type"].text() == "tool_removal") return chat.tools.withdraw(tool["name"].text());
  return tool["definition"] ? chat.tools.load_one(tool["definition"]) : chat.tools.load_named(tool["name"].text());
}

std::string read_part(const Field& part, Role role, ChatInput& chat) {
  if (!part.is_object()) return part.any_text();
  const std::string type = part["type"].any_text();
  if (const Field text = part["text"].otherwise(part["refusal"])) return text.any_text();
  if (type.ends_with("text")) return text_member(part, "text").any_text();
  if (type == "tool_reference") return chat.tools.load_named(part["tool_name"].otherwise(part["name"]).text());
  if (type == "tool_addition" || type == "tool_removal") return read_tool_change(part, chat);
  if (type == "compaction" && part["content"]) return part["content"].any_text();
  if (const std::string source = type_of_part(part["source"]); source == "text" || source == "content") {
    return read_text_document(part, role, chat);
  }
  const std::string kind = attachment_kind(part);
  return kind.empty() ? readable_json(part) : note_attachment(part, kind, role, chat);
}

bool is_result_block(const Field& block) { return type_of_part(block).ends_with("tool_result"); }

// `result` is a turn or a block.
void read_result(const Field& result, ChatInput& chat) {
  std::string text = read_content(text_member(result, "content"), Role::kTool, chat);
  const bool says_so = text.starts_with("Error") || text.starts_with("<tool_use_error>");
  if (!result["is_error"].is_empty() && !says_so) text.insert(0, "Error: ");
  Message& message = chat.add_message(Role::kTool);
  message.tool_call_id = result["tool_call_id"].otherwise(result["tool_use_id"]).any_text();
  message.content = std::move(text);
}

ToolCall read_earlier_call(const Field& call) {
  const Field nested = call.require_object()["function"].otherwise(call["custom"]);
  const Field function = nested.is_object() ? nested : call;
  const Field input = function["input"];
  const bool takes_text = input.is_text() && !type_of_part(call).ends_with("tool_use");
  return {.id = call["id"].any_text(),
          .name = function["name"].any_text(),
          .arguments = takes_text ? Json::object({{"input", input.text()}}).text()
                                  : function["arguments"].otherwise(input).otherwise(function["args"]).any_text()};
}

std::string reasoning_of_block(const Field& block) {
  const std::string text = block["thinking"].otherwise(block["text"]).otherwise(block["summary"]).any_text();
  return text.empty() ? unsealed_reasoning(block["signature"].any_text()) : text;
}

// Routers and other servers' clients give reasoning back as a string, or as blocks that hold one.
std::string reasoning_beside_content(const Field& turn) {
  for (const char* key : {"reasoning_content", "reasoning", "thinking"}) {
    if (const Field field = turn[key]; field.is_text() && !field.is_empty()) return field.text();
  }
  for (const char* key : {"thinking_blocks", "reasoning_details"}) {
    if (!turn[key].is_list()) continue;
    std::string reasoning;
    for (const Field& block : turn[key].items()) {
      if (is_reasoning_part(block)) reasoning += reasoning_of_block(block);
    }
    if (!reasoning.empty()) return reasoning;
  }
  return {};
}

// The result of a hosted tool stands among the blocks, and ends a message.
void read_assistant_blocks(const Field& blocks, bool takes_reasoning, ChatInput& chat) {
  std::vector<Message>& messages = chat.conversation.messages;
  for (const Field& block : blocks.items()) {
    if (is_result_block(block)) {
      read_result(block, chat);
      continue;
    }
    Message& message = messages.back().role == Role::kAssistant ? messages.back() : chat.add_message(Role::kAssistant);
    if (is_reasoning_part(block)) {
      if (takes_reasoning) message.reasoning += reasoning_of_block(block);
    } else if (type_of_part(block).ends_with("tool_use")) {
      message.tool_calls.push_back(read_earlier_call(block));
    } else {
      // Nothing comes between its parts, so that they give the tokens that the model wrote.
      message.content += read_part(block, Role::kAssistant, chat);
    }
  }
}

// Each result is a message of its own, and so is the text between them.
void read_client_blocks(const Field& blocks, Role role, ChatInput& chat) {
  bool in_text = false;
  for (const Field& block : blocks.items()) {
    const bool is_result = is_result_block(block);
    if (is_result) {
      read_result(block, chat);
    } else {
      if (!in_text) chat.add_message(role);
      append_part(chat.conversation.messages.back().content, read_part(block, role, chat));
    }
    in_text = !is_result;
  }
}

}  // namespace

std::vector<Field> read_turns(const Field& history) {
  if (!history.first_item()) history.expected("a list of one message or more");
  return history.items();
}

Role read_role(const Field& turn) {
  const Field role = turn.require_object()["role"];
  const std::string name = role.is_text() ? role.text() : "";
  if (name == "system" || name == "developer") return Role::kSystem;
  if (name == "user") return Role::kUser;
  if (name == "assistant") return Role::kAssistant;
  if (name == "tool" || name == "function") return Role::kTool;
  role.expected("system, developer, user, assistant or tool");
}

// Claude Code opens its system prompt with a line that changes between requests, and would void the cached prefix.
void read_system_prompt(const Field& system, ChatInput& chat) {
  std::string text;
  for (const Field& part : system.is_list() ? system.items() : std::vector{system}) {
    std::string piece =
        system.is_list() ? read_part(part, Role::kSystem, chat) : read_content(part, Role::kSystem, chat);
    if (text.empty() && piece.starts_with("x-anthropic-billing-header:")) {
      const size_t line_end = piece.find('\n');
      piece.erase(0, line_end == std::string::npos ? line_end : line_end + 1);
    }
    append_part(text, piece);
  }
  if (!text.empty()) chat.add_message(Role::kSystem).content = std::move(text);
}

void read_messages(const Field& history, ChatInput& chat) {
  const std::vector<Field> turns = read_turns(history);
  size_t last_user = 0;
  for (size_t i = 0; i < turns.size(); ++i) last_user = read_role(turns[i]) == Role::kUser ? i : last_user;
  for (size_t i = 0; i < turns.size(); ++i) {
    const Field& turn = turns[i];
    const size_t first = chat.conversation.messages.size();
    if (const Role role = read_role(turn); role == Role::kAssistant) {
      chat.add_message(role);
      read_assistant_turn(turn, chat);
    } else if (i >= last_user || turn["clear_at"].any_text() != "next_user_message") {
      read_client_turn(turn, role, chat);
    }
    if (first < chat.conversation.messages.size()) chat.conversation.messages[first].name = turn["name"].any_text();
  }
  chat.conversation.continue_final_message = !turns.back()["prefix"].is_empty() || !turns.back()["partial"].is_empty();
}

void read_client_turn(const Field& turn, Role role, ChatInput& chat) {
  if (role == Role::kTool) return read_result(turn, chat);
  std::vector<Message>& messages = chat.conversation.messages;
  const Field content = text_member(turn, "content");
  const Field images = turn["images"];
  const Field tools = turn["tools"];
  const Field config = turn["output_config"];
  if (!content.is_written() && !images && !tools && !config) content.expected("a string or a list of parts");
  if (const Field effort = config["effort"]) chat.conversation.effort = effort.text();
  if (!tools.is_empty()) add_later_tools(tools, chat);
  if (content.is_empty() && images.is_empty() && (tools || config)) return;

  if (content.first_item()) {
    read_client_blocks(content, role, chat);
  } else {
    std::string text = read_content(content, role, chat);
    chat.add_message(role).content = std::move(text);
  }
  if (images.is_empty()) return;
  if (!chat.sees || !images.is_list())
    return append_part(messages.back().content, note_attachment(images, "image", role, chat));
  std::string marks;
  for (const Field& image : images.items()) marks += note_attachment(image, "image", role, chat);
  messages.back().content.insert(0, marks);
}

void read_assistant_turn(const Field& turn, ChatInput& chat) {
  const Field content = text_member(turn, "content").otherwise(turn["refusal"]);
  const std::string reasoning = reasoning_beside_content(turn);
  const size_t index = chat.conversation.messages.size() - 1;
  if (content.is_list()) read_assistant_blocks(content, reasoning.empty(), chat);
  Message& message = chat.conversation.messages[index];
  if (!content.is_list()) message.content += read_content(content, Role::kAssistant, chat);
  message.reasoning += reasoning;
  for (const Field& calls : {turn["tool_calls"], turn["function_call"]}) {
    if (calls.is_empty()) continue;
    for (const Field& call : calls.is_object() ? std::vector{calls} : calls.items()) {
      if (call) message.tool_calls.push_back(read_earlier_call(call));
    }
  }
}

void add_later_tools(const Field& definitions, ChatInput& chat) {
  const std::vector<Message>& messages = chat.conversation.messages;
  const bool at_top =
      std::ranges::all_of(messages, [](const Message& message) { return message.role == Role::kSystem; });
  std::string news = chat.tools.load(definitions, at_top);
  if (!at_top && !definitions.is_empty()) chat.add_message(Role::kSystem).content = std::move(news);
}

std::string read_content(const Field& content, Role role, ChatInput& chat) {
  if (content.is_object() && content["type"].is_text() &&
      (content["text"].is_text() || (content["image_url"] && !attachment_kind(content).empty()))) {
    return read_part(content, role, chat);
  }
  if (!content.is_list()) {
    const bool written_by_client = role == Role::kUser || role == Role::kSystem;
    if (written_by_client && content && !content.is_text()) content.expected("a string or a list of parts");
    return content.any_text();
  }
  const std::vector<Field> parts = content.items();
  const auto is_part = [](const Field& part) {
    return part.is_object() && (part["type"] || (part["text"] && part.members().size() == 1));
  };
  // A tool's result may itself be a list.
  if (role == Role::kTool && !std::ranges::all_of(parts, is_part)) return content.json();
  std::string text;
  for (const Field& part : parts) append_part(text, read_part(part, role, chat));
  return text;
}

Field text_member(const Field& object, std::string_view key) {
  const Field member = object[key];
  if (member) return member;
  for (const std::string_view other : {"content", "text", "contents", "parts", "message", "value", "output", "result",
                                       "response", "input", "prompt", "body", "Content"}) {
    if (!object[other].is_empty()) member.refuse(fmt::format("is missing: the text belongs there, not in {}", other));
  }
  return member;
}

void append_part(std::string& text, std::string_view part) {
  if (part.empty()) return;
  if (!text.empty() && text.back() != kSightMark && part.front() != kSightMark &&
      !is_space(first_character(part).code)) {
    size_t last = text.size() - 1;
    while (last > 0 && (static_cast<unsigned char>(text[last]) & 0xC0) == 0x80) --last;
    if (!is_space(first_character(std::string_view(text).substr(last)).code)) text += '\n';
  }
  text += part;
}

}  // namespace lockstep
