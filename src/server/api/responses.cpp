// POST /v1/responses
#include <map>

#include "server/api/chat_input.h"
#include "server/api/openai.h"

namespace lockstep {
namespace {

// What the model knows as a plain function, and the client as something else.
struct ToolOrigin {
  std::string name;
  std::string space;    // its namespace, or empty
  bool custom = false;  // it takes one string
};

struct ResponseInput {
  ChatInput chat{.field = "input"};
  std::map<std::string, ToolOrigin> origins;  // by the name that the model sees
};

constexpr const char* kCustomToolSchema =
    R"({"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]})";

std::string flat_tool_name(const std::string& space, const std::string& name) {
  if (space.empty()) return name;
  return space.ends_with("__") ? space + name : space + "__" + name;
}

std::string flat_tool_name(const Field& named) {
  return flat_tool_name(named["namespace"].any_text(), named["name"].any_text());
}

// Hosted tools, such as web_search, are left out: nobody here would run them.
void read_response_tool(const Field& definition, const std::string& space, ResponseInput& input) {
  const std::string type = definition.require_object()["type"].text_or("function");
  if (type != "function" && type != "custom") return;
  Tool tool = read_tool(definition, "parameters");
  const ToolOrigin origin{.name = tool.name, .space = space, .custom = type == "custom"};
  if (origin.custom) {
    tool.parameters = kCustomToolSchema;
    if (const Field grammar = definition["format"]["definition"]) {
      tool.description += "\n\nThe input follows this grammar:\n" + grammar.text();
    }
  }
  tool.name = flat_tool_name(space, tool.name);
  input.origins[tool.name] = origin;
  input.chat.add_tool(definition, std::move(tool), definition["strict"].boolean_or(false));
}

void read_response_tools(const Field& tools, ResponseInput& input) {
  for (const Field& definition : tools.items()) {
    if (definition.require_object()["type"].any_text() != "namespace") {
      read_response_tool(definition, "", input);
      continue;
    }
    for (const Field& inner : definition["tools"].items()) read_response_tool(inner, definition["name"].text(), input);
  }
}

void read_response_tool_choice(const Field& choice, ChatInput& chat) {
  if (!choice.is_object()) {
    chat.tool_use = read_tool_use(choice);
  } else if (choice["type"].any_text() == "allowed_tools") {
    chat.tool_use = read_tool_use(choice["mode"]);
    for (const Field& tool : choice["tools"].items()) {
      if (tool["name"]) chat.allow_tool(tool["name"], flat_tool_name(tool));
    }
    if (chat.allowed_tools.empty()) chat.tool_use = ToolUse::kNever;
  } else {
    chat.require_tool(choice["name"], flat_tool_name(choice));
  }
}

// A reply comes back as several items, which are one turn. Reasoning starts a new one.
Message& assistant_turn(ChatInput& chat, bool starts_turn) {
  std::vector<Message>& messages = chat.conversation.messages;
  if (messages.empty() || messages.back().role != Role::kAssistant) return chat.add_message(Role::kAssistant);
  const bool has_answer = !messages.back().content.empty() || !messages.back().tool_calls.empty();
  return starts_turn && has_answer ? chat.add_message(Role::kAssistant) : messages.back();
}

std::string reasoning_of_item(const Field& item) {
  for (const Field& parts : {item["content"], item["summary"]}) {
    std::string text = parts.is_text() ? parts.text() : "";
    for (const Field& part : parts.is_list() ? parts.items() : std::vector<Field>()) {
      text += (part.is_object() ? part["text"] : part).any_text();
    }
    if (!text.empty()) return text;
  }
  return {};
}

// Other models' built-in tools, such as local_shell_call, are shown as functions of that name.
ToolCall call_of_item(const Field& item, const std::string& type) {
  ToolCall call{.id = item["call_id"].any_text(), .name = flat_tool_name(item)};
  if (call.name.empty()) call.name = type.substr(0, type.size() - std::string_view("_call").size());
  call.arguments = type == "custom_tool_call"
                       ? Json::object({{"input", item["input"].any_text()}}).text()
                       : item["arguments"].otherwise(item["action"]).otherwise(item["operation"]).any_text();
  return call;
}

// Items that say nothing to the model, such as a hosted search or another server's compaction, are passed over.
void read_input_item(const Field& item, ResponseInput& input) {
  ChatInput& chat = input.chat;
  const std::string type = item.require_object()["type"].text_or(item["role"] || !item["id"] ? "message" : "");
  if (type == "message") {
    const Role role = read_role(item);
    const std::vector<Message>& messages = chat.conversation.messages;
    const bool follows_text =
        !messages.empty() && !messages.back().content.empty() && messages.back().tool_calls.empty();
    Message& message = role == Role::kAssistant ? assistant_turn(chat, follows_text) : chat.add_message(role);
    message.content += chat.read_content(item["content"], role);
  } else if (type == "reasoning") {
    assistant_turn(chat, true).reasoning += reasoning_of_item(item);
  } else if (type.ends_with("_call_output")) {
    Message& result = chat.add_message(Role::kTool);
    result.tool_call_id = item["call_id"].otherwise(item["id"]).any_text();
    result.content = chat.read_content(item["output"], Role::kTool);
  } else if (type.ends_with("_call") && (item["call_id"] || type == "function_call")) {
    assistant_turn(chat, false).tool_calls.push_back(call_of_item(item, type));
  } else if (type == "additional_tools" || type == "tool_search_output") {
    read_response_tools(item["tools"], input);
  }
}

ResponseInput read_response_input(const Field& body) {
  refuse_features(body, {"previous_response_id", "conversation", "prompt", "background"},
                  "is not served, since nothing is stored here: send the whole history as input");
  ResponseInput input;
  ChatInput& chat = input.chat;
  read_response_tools(body["tools"], input);
  if (std::string instructions = body["instructions"].text_or(""); !instructions.empty()) {
    chat.add_message(Role::kSystem).content = std::move(instructions);
  }
  if (body["input"].is_text()) {
    chat.add_message(Role::kUser).content = body["input"].text();
  } else {
    for (const Field& item : read_turns(body["input"])) read_input_item(item, input);
  }
  chat.single_call = !body["parallel_tool_calls"].boolean_or(true);
  read_response_tool_choice(body["tool_choice"], chat);
  chat.read_thinking(body);
  return input;
}

Job read_response_job(const Call& call, ChatInput& chat) {
  const Field& body = call.body;
  Job job = read_job(call, body["max_output_tokens"], body["stop"]);
  if (const Field top = body["top_logprobs"]) job.settings.top_logprobs = top.integer(0, kMaxTopLogprobs);
  job.logprobs = job.settings.top_logprobs > 0;
  for (const Field& extra : body["include"].items()) job.logprobs |= extra.text() == "message.output_text.logprobs";
  prepare_chat(call.service, chat, read_answer_format(body, body["text"]["format"]), job);
  return job;
}

// Reads a custom tool's one string out of the JSON arguments as they grow.
class CustomInput {
 public:
  // What `arguments` add to the string since the last call.
  std::string advance(std::string_view arguments) {
    if (at_ == 0) {
      const size_t value = arguments.find_first_not_of(": \n", arguments.find(':'));
      if (value == std::string_view::npos || arguments[value] != '"') return {};
      at_ = value + 1;
    }
    std::string text;
    at_ += append_unescaped(arguments.substr(at_), text);
    return text;
  }

 private:
  size_t at_ = 0;
};

class Responses final : public Dialect {
 public:
  Responses(const Call& call, ResponseInput input)
      : Dialect(call.service, read_response_job(call, input.chat)),
        origins_(std::move(input.origins)),
        head_(Json::object({{"id", "resp_" + id_},
                            {"object", "response"},
                            {"created_at", unix_seconds()},
                            {"model", job().model},
                            {"system_fingerprint", call.service.fingerprint},
                            {"temperature", job().settings.sampling.temperature},
                            {"top_p", job().settings.sampling.top_p},
                            {"store", false}})) {
    const auto repeat = [&](std::string_view key, const char* fallback) {
      head_.set(key, Json::verbatim(call.body[key] ? call.body[key].json() : fallback));
    };
    for (const char* key : {"instructions", "max_output_tokens", "metadata", "reasoning"}) repeat(key, "null");
    repeat("parallel_tool_calls", "true");
    repeat("text", R"({"format":{"type":"text"}})");
    repeat("tool_choice", R"("auto")");
    repeat("tools", "[]");
  }

  [[nodiscard]] Json whole(const std::vector<Choice>& choices) const override {
    const Choice& choice = choices.front();
    Json output = Json::list();
    for (size_t i = 0; i < choice.parts.size(); ++i) output.push(item_json(choice, i, true));
    const Usage usage = usage_of(job(), choices);
    const bool cut = choice.ending == Ending::kLength;
    Json response = response_json(cut ? "incomplete" : "completed", output, Json());
    response.set("incomplete_details", cut ? Json::object({{"reason", "max_output_tokens"}}) : Json());
    response.set("usage",
                 Json::object({{"input_tokens", usage.prompt_tokens},
                               {"input_tokens_details",
                                Json::object({{"cached_tokens", usage.cached_tokens}, {"cache_write_tokens", 0}})},
                               {"output_tokens", usage.reply_tokens},
                               {"output_tokens_details", Json::object({{"reasoning_tokens", usage.reasoning_tokens}})},
                               {"total_tokens", usage.prompt_tokens + usage.reply_tokens}}));
    add_report(response, choice);
    return response;
  }

  // Codex compacts only on a failed stream with this code.
  [[nodiscard]] bool streams(const ApiError& refusal) const override {
    return refusal.code() == kContextLengthExceeded;
  }

  void open() override {
    send_progress("response.created");
    beat();
  }

  // Codex's idle timer does not see comments.
  void beat() override { send_progress("response.in_progress"); }

  void open_part(const Choice& choice) override {
    const size_t index = choice.parts.size() - 1;
    const Part& part = choice.parts.back();
    custom_input_ = {};
    send(
        typed_json("response.output_item.added", {{"output_index", index}, {"item", item_json(choice, index, false)}}));
    if (part.kind != Part::Kind::kCall) {
      send(part_event(choice, "response.content_part.added").set("part", content_json(choice, part)));
    }
  }

  void extend_part(const Choice& choice, std::string_view text) override {
    const Part& part = choice.parts.back();
    const std::string delta = origin_of(part).custom ? custom_input_.advance(part.text) : std::string(text);
    if (delta.empty()) return;
    Json event = part_event(choice, event_stem(part) + ".delta").set("delta", delta);
    if (part.kind == Part::Kind::kContent) {
      const size_t first = std::max(std::exchange(scored_, part.end_token), part.first_token);
      event.set("logprobs", logprobs_json(choice, first, part.end_token));
    }
    send(std::move(event));
  }

  void close_part(const Choice& choice) override {
    const size_t index = choice.parts.size() - 1;
    const Part& part = choice.parts.back();
    Json done = part_event(choice, event_stem(part) + ".done");
    if (part.kind == Part::Kind::kCall) {
      add_call(done, part);
      send(std::move(done));
    } else {
      done.set("text", part.text);
      if (part.kind == Part::Kind::kContent)
        done.set("logprobs", logprobs_json(choice, part.first_token, part.end_token));
      send(std::move(done));
      send(part_event(choice, "response.content_part.done").set("part", content_json(choice, part)));
    }
    send(typed_json("response.output_item.done", {{"output_index", index}, {"item", item_json(choice, index, true)}}));
  }

  void close(const std::vector<Choice>& choices) override {
    const bool cut = choices.front().ending == Ending::kLength;
    send(typed_json(cut ? "response.incomplete" : "response.completed", {{"response", whole(choices)}}));
  }

  void abort(const ApiError& error) override {
    const Json details = Json::object(
        {{"code", error.code().empty() ? "server_error" : error.code()}, {"message", valid_utf8(error.what())}});
    send(typed_json("response.failed", {{"response", response_json("failed", Json::list(), details)}}));
  }

 private:
  [[nodiscard]] ToolOrigin origin_of(const Part& part) const {
    const auto found = origins_.find(part.name);
    return found == origins_.end() ? ToolOrigin{.name = part.name} : found->second;
  }

  [[nodiscard]] std::string event_stem(const Part& part) const {
    if (part.kind == Part::Kind::kReasoning) return "response.reasoning_text";
    if (part.kind == Part::Kind::kContent) return "response.output_text";
    return origin_of(part).custom ? "response.custom_tool_call_input" : "response.function_call_arguments";
  }

  [[nodiscard]] std::string item_id(const Part& part, size_t index) const {
    const char* prefix = part.kind == Part::Kind::kContent ? "msg" : "rs";
    if (part.kind == Part::Kind::kCall) prefix = origin_of(part).custom ? "ctc" : "fc";
    return fmt::format("{}_{}{:04x}", prefix, id_, index);
  }

  [[nodiscard]] Json logprobs_json(const Choice& choice, size_t first, size_t end) const {
    if (!job().logprobs || first >= end) return Json::list();
    return logprob_entries(service().tokenizer, std::span(choice.tokens).subspan(first, end - first));
  }

  [[nodiscard]] Json content_json(const Choice& choice, const Part& part) const {
    if (part.kind == Part::Kind::kReasoning) return typed_json("reasoning_text", {{"text", part.text}});
    return typed_json("output_text", {{"text", part.text},
                                      {"annotations", Json::list()},
                                      {"logprobs", logprobs_json(choice, part.first_token, part.end_token)}});
  }

  void add_call(Json& object, const Part& part) const {
    const ToolOrigin origin = origin_of(part);
    object.set("name", origin.name);
    if (!origin.space.empty()) object.set("namespace", origin.space);
    object.set(origin.custom ? "input" : "arguments", origin.custom ? CustomInput().advance(part.text) : part.text);
  }

  [[nodiscard]] Json item_json(const Choice& choice, size_t index, bool done) const {
    const Part& part = choice.parts[index];
    const char* status = part.cut ? "incomplete" : "completed";
    Json item = Json::object({{"id", item_id(part, index)}, {"status", done ? status : "in_progress"}});
    if (part.kind == Part::Kind::kCall) {
      item.set("type", origin_of(part).custom ? "custom_tool_call" : "function_call").set("call_id", "call_" + part.id);
      add_call(item, part);
      return item;
    }
    if (part.kind == Part::Kind::kReasoning) {
      item.set("type", "reasoning").set("summary", Json::list());
    } else {
      item.set("type", "message").set("role", "assistant");
    }
    return item.set("content", done ? Json::list().push(content_json(choice, part)) : Json::list());
  }

  [[nodiscard]] Json response_json(std::string_view status, const Json& output, const Json& error) const {
    return Json(head_).set("status", status).set("output", output).set("error", error);
  }

  [[nodiscard]] Json part_event(const Choice& choice, std::string_view type) const {
    const size_t index = choice.parts.size() - 1;
    Json event = typed_json(type, {{"item_id", item_id(choice.parts.back(), index)}, {"output_index", index}});
    if (choice.parts.back().kind != Part::Kind::kCall) event.set("content_index", 0);
    return event;
  }

  void send_progress(std::string_view type) {
    send(typed_json(type, {{"response", response_json("in_progress", Json::list(), Json())}}));
  }

  void send(Json event) { send_event(event.set("sequence_number", sequence_++)); }

  std::string id_ = fresh_id("");
  std::map<std::string, ToolOrigin> origins_;
  Json head_;
  int sequence_ = 0;
  size_t scored_ = 0;  // tokens whose log-probabilities a delta has carried
  CustomInput custom_input_;
};

}  // namespace

std::unique_ptr<Dialect> read_response(const Call& call) {
  return std::make_unique<Responses>(call, read_response_input(call.body));
}

std::vector<Token> response_prompt(const Call& call) {
  ResponseInput input = read_response_input(call.body);
  return render_chat(call.service, input.chat).tokens;
}

}  // namespace lockstep
