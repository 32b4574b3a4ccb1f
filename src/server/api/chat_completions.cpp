// POST /v1/chat/completions
#include "server/api/chat_input.h"
#include "server/api/openai.h"

namespace lockstep {
namespace {

void read_earlier_calls(const Field& turn, Message& message) {
  std::vector<Field> calls = turn["tool_calls"].is_list() ? turn["tool_calls"].items() : std::vector<Field>();
  if (const Field lone = turn["function_call"]) calls.push_back(lone);
  for (const Field& call : calls) {
    if (!call.is_object()) continue;
    const Field nested = call["function"].otherwise(call["custom"]);
    const Field function = nested.is_object() ? nested : call;
    const Field input = function["input"];
    message.tool_calls.push_back({.id = call["id"].any_text(),
                                  .name = function["name"].any_text(),
                                  .arguments = input.is_text() ? Json::object({{"input", input.text()}}).text()
                                                               : function["arguments"].otherwise(input).any_text()});
  }
}

// Routers and other servers' clients give reasoning back as a string, or as blocks that hold one.
std::string read_earlier_reasoning(const Field& turn) {
  for (const char* key : {"reasoning_content", "reasoning", "thinking"}) {
    if (const Field field = turn[key]; field.is_text() && field.json() != "\"\"") return field.text();
  }
  for (const char* key : {"thinking_blocks", "reasoning_details", "content"}) {
    if (!turn[key].is_list()) continue;
    std::string reasoning;
    for (const Field& block : turn[key].items()) {
      if (block.is_object() && is_reasoning_part(block))
        reasoning += block["thinking"].otherwise(block["text"]).any_text();
    }
    if (!reasoning.empty()) return reasoning;
  }
  return {};
}

void read_chat_tools(const Field& body, ChatInput& chat) {
  for (const Field& tool : body["tools"].items()) {
    if (tool.require_object()["type"].text_or("function") != "function") tool["type"].expected("function");
    const Field function = tool["function"];
    chat.add_tool(function, read_tool(function, "parameters"), function["strict"].boolean_or(false));
  }
  chat.single_call = !body["parallel_tool_calls"].boolean_or(true);
  const Field choice = body["tool_choice"];
  if (!choice.is_object()) {
    chat.tool_use = read_tool_use(choice);
  } else if (const Field allowed = choice["allowed_tools"]) {
    chat.tool_use = read_tool_use(allowed["mode"]);
    for (const Field& tool : allowed["tools"].items()) {
      chat.allow_tool(tool["function"]["name"], tool["function"]["name"].text());
    }
    if (chat.allowed_tools.empty()) chat.tool_use = ToolUse::kNever;
  } else {
    chat.require_tool(choice["function"]["name"], choice["function"]["name"].text());
  }
}

ChatInput read_chat_input(const Field& body) {
  ChatInput chat{.field = "messages"};
  for (const Field& turn : read_turns(body["messages"])) {
    Message& message = chat.add_message(read_role(turn));
    message.content = chat.read_content(turn["content"].otherwise(turn["refusal"]), message.role);
    if (message.role == Role::kTool) message.tool_call_id = turn["tool_call_id"].any_text();
    message.name = turn["name"].any_text();
    if (message.role != Role::kAssistant) continue;
    message.reasoning = read_earlier_reasoning(turn);
    read_earlier_calls(turn, message);
  }
  read_chat_tools(body, chat);
  chat.read_thinking(body);
  chat.conversation.continue_final_message = body["continue_final_message"].boolean_or(false);
  chat.conversation.add_generation_prompt =
      body["add_generation_prompt"].boolean_or(true) && !chat.conversation.continue_final_message;
  return chat;
}

Job read_chat_job(const Call& call) {
  const Field& body = call.body;
  refuse_features(body, {"audio", "web_search_options", "echo", "chat_template"});
  refuse_features(body, {"functions", "function_call"}, "is not served: send tools and tool_choice");
  for (const Field& modality : body["modalities"].items()) {
    if (modality.text() != "text") modality.expected("text");
  }
  Job job = read_job(call, body["max_completion_tokens"].otherwise(body["max_tokens"]), body["stop"]);
  job.choices = read_choice_count(body);
  if (const Field top = body["top_logprobs"]) job.settings.top_logprobs = top.integer(0, kMaxTopLogprobs);
  job.logprobs = body["logprobs"].boolean_or(false) || job.settings.top_logprobs > 0;
  ChatInput chat = read_chat_input(body);
  prepare_chat(call.service, chat, read_answer_format(body, body["response_format"]), job);
  return job;
}

Json chat_call_json(const Part& part) {
  return Json::object({{"id", "call_" + part.id},
                       {"type", "function"},
                       {"function", Json::object({{"name", part.name}, {"arguments", part.text}})}});
}

class ChatCompletions final : public ChoicesDialect {
 public:
  explicit ChatCompletions(const Call& call)
      : ChoicesDialect(call, read_chat_job(call), {"chatcmpl-", "chat.completion", "chat.completion.chunk"}) {}

  [[nodiscard]] Json whole(const std::vector<Choice>& choices) const override {
    Json entries = Json::list();
    for (const Choice& choice : choices) {
      entries.push(finished_entry(choice, entry(choice, "message", message_json(choice), 0)));
    }
    return whole_reply(choices, entries);
  }

  void start(const Choice& choice) override {
    send_delta(choice, Json::object({{"role", "assistant"}, {"content", ""}}));
  }

  void open_part(const Choice& choice) override {
    const Part& part = choice.parts.back();
    if (part.kind == Part::Kind::kCall) send_delta(choice, call_delta(part, chat_call_json(part)));
  }

  void extend_part(const Choice& choice, std::string_view text) override {
    const Part& part = choice.parts.back();
    const Json delta =
        part.kind == Part::Kind::kCall
            ? call_delta(part, Json::object({{"function", Json::object({{"arguments", text}})}}))
            : Json::object({{part.kind == Part::Kind::kContent ? "content" : "reasoning_content", text}});
    Json chunk = entry(choice, "delta", delta, take_unsent(choice));
    if (job().mark_drafts) chunk.set("from_draft", part.from_draft);
    send_chunk(std::move(chunk));
  }

  void end_round(const Choice& choice) override {
    if (has_unsent(choice) && (job().logprobs || job().return_token_ids)) send_delta(choice, Json::object());
  }

  void finish(const Choice& choice) override {
    send_last_chunk(choice, entry(choice, "delta", Json::object(), take_unsent(choice)));
  }

 private:
  static Json message_json(const Choice& choice) {
    Json calls = Json::list();
    bool called = false;
    for (const Part& part : choice.parts) {
      if (part.kind != Part::Kind::kCall) continue;
      calls.push(chat_call_json(part));
      called = true;
    }
    const std::string content = choice.text_of(Part::Kind::kContent);
    Json message = Json::object({{"role", "assistant"},
                                 {"content", called ? Json::text_or_null(content) : Json(content)},
                                 {"reasoning_content", Json::text_or_null(choice.text_of(Part::Kind::kReasoning))}});
    if (called) message.set("tool_calls", calls);
    return message;
  }

  // With the choice's tokens from `first` on.
  [[nodiscard]] Json entry(const Choice& choice, std::string_view key, const Json& message, size_t first) const {
    const auto tokens = std::span(choice.tokens).subspan(first);
    Json logprobs;
    if (job().logprobs && !(job().stream && tokens.empty())) {
      logprobs = Json::object({{"content", logprob_entries(service().tokenizer, tokens)}});
    }
    Json result = Json::object({{"index", choice.index}, {key, message}, {"logprobs", logprobs}});
    if (job().return_token_ids) result.set("token_ids", Json::list_of(choice.token_ids(first)));
    return result;
  }

  void send_delta(const Choice& choice, const Json& delta) {
    send_chunk(entry(choice, "delta", delta, take_unsent(choice)));
  }

  static Json call_delta(const Part& part, Json call) {
    return Json::object({{"tool_calls", Json::list().push(call.set("index", part.call))}});
  }
};

}  // namespace

std::unique_ptr<Dialect> read_chat_completion(const Call& call) { return std::make_unique<ChatCompletions>(call); }

std::vector<Token> chat_completion_prompt(const Call& call) {
  ChatInput chat = read_chat_input(call.body);
  return render_chat(call.service, chat).tokens;
}

}  // namespace lockstep
