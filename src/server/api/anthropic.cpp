// POST /v1/messages
#include "base/fingerprint.h"
#include "server/api/chat_input.h"
#include "server/api/conversation/thinking.h"
#include "server/api/conversation/turns.h"
#include "server/api/unserved_fields.h"

namespace lockstep {
namespace {

ChatInput read_anthropic_input(const Call& call) {
  ChatInput chat = begin_chat(call, "messages", ToolStyle::kMessages);
  read_messages(call.body["messages"], chat);
  // A last turn of the assistant's is the start of the reply.
  const std::vector<Message>& messages = chat.conversation.messages;
  chat.conversation.continue_final_message = !messages.empty() && messages.back().role == Role::kAssistant &&
                                             messages.back().tool_calls.empty() && !messages.back().content.empty();
  end_chat(call.body, chat);
  chat.conversation.thinking = chat.conversation.thinking.value_or(false);
  return chat;
}

Job read_anthropic_job(const Call& call) {
  refuse_several_choices(call.body);
  if (const Field top = call.body["top_logprobs"]; !call.body["logprobs"].is_empty() || (top && !top.equals(0))) {
    top.otherwise(call.body["logprobs"]).refuse("is not served in Messages: use /v1/chat/completions");
  }
  Job job = read_job(call);
  ChatInput chat = read_anthropic_input(call);
  prepare_chat(call, chat, job);
  return job;
}

const char* anthropic_stop_reason(Ending ending) {
  if (ending == Ending::kStopString) return "stop_sequence";
  if (ending == Ending::kToolCalls) return "tool_use";
  if (ending == Ending::kAborted) return "pause_turn";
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

// Some clients drop a thinking block that has none. It is never checked, but it brings back reasoning that was omitted.
std::string thinking_signature(const Part& part, bool omits_thinking) {
  return omits_thinking ? sealed_reasoning(part.text) : sha256_hex(part.text);
}

Json content_block(const Part& part, bool omits_thinking) {
  if (part.kind == Part::Kind::kContent) return Json::object({{"type", "text"}, {"text", part.text}});
  if (part.kind == Part::Kind::kReasoning) {
    return Json::object({{"type", "thinking"},
                         {"thinking", omits_thinking ? "" : part.text},
                         {"signature", part.text.empty() ? "" : thinking_signature(part, omits_thinking)}});
  }
  // `input` must be an object, and closing a cut call's would pass half of its arguments for the whole.
  return Json::object({{"type", "tool_use"},
                       {"id", "toolu_" + part.id},
                       {"name", part.name},
                       {"input", part.cut || !is_json(part.text) ? Json::object() : Json::verbatim(part.text)}});
}

class AnthropicMessages final : public Dialect {
 public:
  explicit AnthropicMessages(const Call& call)
      : Dialect(call.service, read_anthropic_job(call)),
        omits_thinking_(call.body["thinking"].is_object() && call.body["thinking"]["display"].any_text() == "omitted") {
  }

  [[nodiscard]] Json whole(const std::vector<Choice>& choices) const override {
    const Choice& choice = choices.front();
    Json content = Json::list();
    for (const Part& part : choice.parts) content.push(content_block(part, omits_thinking_));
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
         {{"index", choice.parts.size() - 1}, {"content_block", content_block(choice.parts.back(), omits_thinking_)}});
  }

  void extend_part(const Choice& choice, std::string_view text) override {
    switch (choice.parts.back().kind) {
      case Part::Kind::kReasoning:
        if (!omits_thinking_) send_delta(choice, "thinking_delta", "thinking", text);
        return;
      case Part::Kind::kContent:
        return send_delta(choice, "text_delta", "text", text);
      case Part::Kind::kCall:
        return send_delta(choice, "input_json_delta", "partial_json", text);
    }
  }

  void close_part(const Choice& choice) override {
    const Part& part = choice.parts.back();
    if (part.kind == Part::Kind::kReasoning) {
      send_delta(choice, "signature_delta", "signature", thinking_signature(part, omits_thinking_));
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
                         {"system_fingerprint", fingerprint()},
                         {"content", content},
                         {"usage", usage_json(choice)}});
  }

  void send(std::string_view type, Json::Members members) { send_event(typed_json(type, members)); }

  void send_delta(const Choice& choice, std::string_view type, std::string_view key, std::string_view text) {
    send("content_block_delta", {{"index", choice.parts.size() - 1}, {"delta", typed_json(type, {{key, text}})}});
  }

  bool omits_thinking_;
  std::string id_ = fresh_id("msg_");
};

}  // namespace

std::unique_ptr<Dialect> read_anthropic_message(const Call& call) { return std::make_unique<AnthropicMessages>(call); }

std::vector<Token> anthropic_prompt(const Call& call) {
  ChatInput chat = read_anthropic_input(call);
  return render_chat(call, chat).tokens;
}

Json anthropic_error(const ApiError& error) {
  Json details = typed_json(anthropic_error_type(error.status()), {{"message", valid_utf8(error.what())}});
  if (!error.code().empty()) details.set("code", error.code());
  return typed_json("error", {{"error", details}});
}

}  // namespace lockstep
