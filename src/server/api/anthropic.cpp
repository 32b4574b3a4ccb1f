// POST /v1/messages
#include "base/fingerprint.h"
#include "server/api/chat_input.h"

namespace lockstep {
namespace {

// Claude Code opens its system prompt with a line that changes between requests, and would void the cached prefix.
std::string read_system_prompt(const Field& system, ChatInput& chat) {
  std::string text;
  const auto append = [&text](std::string_view block) {
    if (text.empty() && block.starts_with("x-anthropic-billing-header:")) {
      const size_t line_end = block.find('\n');
      block.remove_prefix(line_end == std::string_view::npos ? block.size() : line_end + 1);
    }
    text += block;
  };
  if (!system.is_list()) {
    append(chat.read_content(system, Role::kSystem));
    return text;
  }
  for (const Field& block : system.items()) append(chat.read_part(block, Role::kSystem));
  return text;
}

std::string block_type(const Field& block) { return block.is_object() ? block["type"].any_text() : ""; }

void read_assistant_blocks(const Field& content, ChatInput& chat) {
  Message& message = chat.add_message(Role::kAssistant);
  for (const Field& block : content.items()) {
    const std::string type = block_type(block);
    if (type == "thinking") {
      message.reasoning += block["thinking"].any_text();
    } else if (type == "tool_use") {
      message.tool_calls.push_back({block["id"].any_text(), block["name"].any_text(), block["input"].any_text()});
    } else {
      message.content += chat.read_part(block, Role::kAssistant);
    }
  }
}

// Each result is a message of its own, and so is the text between them.
void read_user_blocks(const Field& content, Role role, ChatInput& chat) {
  bool in_text = false;
  for (const Field& block : content.items()) {
    const bool is_result = block_type(block) == "tool_result";
    if (is_result) {
      Message& result = chat.add_message(Role::kTool);
      result.tool_call_id = block["tool_use_id"].any_text();
      result.content = chat.read_content(block["content"], Role::kTool);
    } else {
      if (!in_text) chat.add_message(role);
      chat.conversation.messages.back().content += chat.read_part(block, role);
    }
    in_text = !is_result;
  }
}

void read_anthropic_tools(const Field& body, ChatInput& chat) {
  for (const Field& tool : body["tools"].items()) {
    // Those without a schema are run by Anthropic, or known only to its models.
    if (!tool.require_object()["input_schema"] && tool["type"].text_or("custom") != "custom") continue;
    chat.add_tool(tool, read_tool(tool, "input_schema"), tool["strict"].boolean_or(false));
  }
  const Field choice = body["tool_choice"];
  chat.single_call = choice["disable_parallel_tool_use"].boolean_or(false);
  if (choice["type"].any_text() == "tool") {
    chat.require_tool(choice["name"], choice["name"].text());
  } else {
    chat.tool_use = read_tool_use(choice["type"]);
  }
}

ChatInput read_anthropic_input(const Field& body) {
  ChatInput chat{.field = "messages"};
  if (std::string system = read_system_prompt(body["system"], chat); !system.empty()) {
    chat.add_message(Role::kSystem).content = std::move(system);
  }
  for (const Field& turn : read_turns(body["messages"])) {
    const Role role = read_role(turn);
    const Field content = turn["content"];
    if (!content.first_item()) {
      Message& message = chat.add_message(role);
      message.content = chat.read_content(content, role);
    } else if (role == Role::kAssistant) {
      read_assistant_blocks(content, chat);
    } else {
      read_user_blocks(content, role, chat);
    }
  }
  read_anthropic_tools(body, chat);
  chat.read_thinking(body);

  Conversation& conversation = chat.conversation;
  conversation.thinking = conversation.thinking.value_or(false);
  // A last turn of the assistant's is the start of the reply.
  const Message& last = conversation.messages.back();
  conversation.continue_final_message =
      last.role == Role::kAssistant && last.tool_calls.empty() && !last.content.empty();
  conversation.add_generation_prompt = !conversation.continue_final_message;
  return chat;
}

Job read_anthropic_job(const Call& call) {
  const Field& body = call.body;
  refuse_features(body, {"mcp_servers", "container"});
  Job job = read_job(call, body["max_tokens"], body["stop_sequences"]);
  ChatInput chat = read_anthropic_input(body);
  const Field format = body["output_config"]["format"].otherwise(body["output_format"]);
  prepare_chat(call.service, chat, read_answer_format(body, format), job);
  return job;
}

const char* anthropic_stop_reason(Ending ending) {
  if (ending == Ending::kStopString) return "stop_sequence";
  if (ending == Ending::kToolCalls) return "tool_use";
  return ending == Ending::kLength ? "max_tokens" : "end_turn";
}

const char* anthropic_error_type(int status) {
  switch (status) {
    case 401:
      return "authentication_error";
    case 403:
      return "permission_error";
    case 404:
      return "not_found_error";
    case 413:
      return "request_too_large";
    case 429:
      return "rate_limit_error";
    default:
      return status < 500 ? "invalid_request_error" : "api_error";
  }
}

// Some clients drop a thinking block that has none. It is never checked.
std::string thinking_signature(const Part& part) { return sha256_hex(part.text); }

Json content_block(const Part& part) {
  if (part.kind == Part::Kind::kContent) return Json::object({{"type", "text"}, {"text", part.text}});
  if (part.kind == Part::Kind::kReasoning) {
    return Json::object({{"type", "thinking"},
                         {"thinking", part.text},
                         {"signature", part.text.empty() ? "" : thinking_signature(part)}});
  }
  // `input` must be an object, and closing a cut call's would pass half of its arguments for the whole.
  return Json::object({{"type", "tool_use"},
                       {"id", "toolu_" + part.id},
                       {"name", part.name},
                       {"input", part.cut || !is_json(part.text) ? Json::object() : Json::verbatim(part.text)}});
}

class AnthropicMessages final : public Dialect {
 public:
  explicit AnthropicMessages(const Call& call) : Dialect(call.service, read_anthropic_job(call)) {}

  [[nodiscard]] Json whole(const std::vector<Choice>& choices) const override {
    const Choice& choice = choices.front();
    Json content = Json::list();
    for (const Part& part : choice.parts) content.push(content_block(part));
    Json message = message_json(choice, content);
    add_ending(message, choice);
    add_report(message, choice);
    return message;
  }

  void beat() override { send("ping", {}); }

  void start(const Choice& choice) override {
    send("message_start",
         {{"message", message_json(choice, Json::list()).set("stop_reason", Json()).set("stop_sequence", Json())}});
  }

  void open_part(const Choice& choice) override {
    send("content_block_start",
         {{"index", choice.parts.size() - 1}, {"content_block", content_block(choice.parts.back())}});
  }

  void extend_part(const Choice& choice, std::string_view text) override {
    switch (choice.parts.back().kind) {
      case Part::Kind::kReasoning:
        return send_delta(choice, "thinking_delta", "thinking", text);
      case Part::Kind::kContent:
        return send_delta(choice, "text_delta", "text", text);
      case Part::Kind::kCall:
        return send_delta(choice, "input_json_delta", "partial_json", text);
    }
  }

  void close_part(const Choice& choice) override {
    const Part& part = choice.parts.back();
    if (part.kind == Part::Kind::kReasoning) {
      send_delta(choice, "signature_delta", "signature", thinking_signature(part));
    }
    send("content_block_stop", {{"index", choice.parts.size() - 1}});
  }

  void close(const std::vector<Choice>& choices) override {
    const Choice& choice = choices.front();
    Json delta = Json::object();
    add_ending(delta, choice);
    Json event = typed_json("message_delta", {{"delta", delta}, {"usage", usage_json(choice)}});
    add_report(event, choice);
    send_event(event);
    send("message_stop", {});
  }

  void abort(const ApiError& error) override { send_event(anthropic_error(error)); }

 private:
  static void add_ending(Json& object, const Choice& choice) {
    object.set("stop_reason", anthropic_stop_reason(choice.ending));
    object.set("stop_sequence", Json::text_or_null(choice.stop_string));
  }

  [[nodiscard]] Json usage_json(const Choice& choice) const {
    return Json::object({{"input_tokens", std::ssize(job().prompts.front().tokens) - choice.cached_tokens},
                         {"cache_creation_input_tokens", 0},
                         {"cache_read_input_tokens", choice.cached_tokens},
                         {"output_tokens", choice.tokens.size()}});
  }

  [[nodiscard]] Json message_json(const Choice& choice, const Json& content) const {
    return Json::object({{"id", id_},
                         {"type", "message"},
                         {"role", "assistant"},
                         {"model", job().model},
                         {"system_fingerprint", service().fingerprint},
                         {"content", content},
                         {"usage", usage_json(choice)}});
  }

  void send(std::string_view type, Json::Members members) { send_event(typed_json(type, members)); }

  void send_delta(const Choice& choice, std::string_view type, std::string_view key, std::string_view text) {
    send("content_block_delta", {{"index", choice.parts.size() - 1}, {"delta", typed_json(type, {{key, text}})}});
  }

  std::string id_ = fresh_id("msg_");
};

}  // namespace

std::unique_ptr<Dialect> read_anthropic_message(const Call& call) { return std::make_unique<AnthropicMessages>(call); }

std::vector<Token> anthropic_prompt(const Call& call) {
  ChatInput chat = read_anthropic_input(call.body);
  return render_chat(call.service, chat).tokens;
}

Json anthropic_error(const ApiError& error) {
  Json details = typed_json(anthropic_error_type(error.status()), {{"message", valid_utf8(error.what())}});
  if (!error.code().empty()) details.set("code", error.code());
  return typed_json("error", {{"error", details}});
}

}  // namespace lockstep
