// POST /v1/responses
#include <algorithm>

#include "server/api/conversation/thinking.h"
#include "server/api/openai.h"
#include "server/api/responses/response_input.h"
#include "server/api/responses/response_settings.h"
#include "server/api/unserved_fields.h"

namespace lockstep {
namespace {

bool includes_extra(const Field& body, std::string_view extra) {
  return std::ranges::any_of(body["include"].items(), [&](const Field& item) { return item.text() == extra; });
}

bool wants_summary(const Field& reasoning) {
  if (!reasoning.is_object()) return false;
  return reasoning["summary"].otherwise(reasoning["generate_summary"]).text_or("none") != "none";
}

Job read_response_job(const Call& call, ChatInput& chat) {
  const Field& body = call.body;
  refuse_several_choices(body);
  Job job = read_job(call);
  if (const Field top = body["top_logprobs"]) job.settings.top_logprobs = top.integer(0, kMaxTopLogprobs);
  job.logprobs = includes_extra(body, "message.output_text.logprobs") || job.settings.top_logprobs > 0 ||
                 body["logprobs"].boolean_or(false);
  if (body["prompt_cache_options"]["prewarm"].boolean_or(false)) job.settings.max_tokens = 0;
  prepare_chat(call, chat, job);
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
  Responses(const Call& call, ChatInput chat)
      : Dialect(call.service, read_response_job(call, chat)),
        tools_(std::move(chat.tools)),
        store_(call.body["store"].boolean_or(true) ? &call.service.items : nullptr),
        caller_(call.caller),
        summarizes_(wants_summary(call.body["reasoning"])),
        seals_(includes_extra(call.body, "reasoning.encrypted_content")),
        head_(response_settings(call.body, job())),
        sorter_(call.service.tokenizer, job()) {
    head_.set("id", "resp_" + id_).set("object", "response").set("created_at", unix_seconds());
  }

  [[nodiscard]] Json whole(const std::vector<Choice>& choices) const override {
    const Choice& choice = choices.front();
    const std::vector<ShownToken> tokens = answer_tokens(choice);
    Json output = Json::list();
    for (size_t i = 0; i < choice.parts.size(); ++i) output.push(finished_item(choice, i, tokens));
    const Usage usage = usage_of(job(), choices);
    const bool cut = is_cut(choice.ending);
    Json response = Json(head_)
                        .set("system_fingerprint", fingerprint())
                        .set("status", cut ? "incomplete" : "completed")
                        .set("output", output);
    response.set("error", Json()).set("completed_at", cut ? Json() : Json(unix_seconds()));
    response.set(
        "incomplete_details",
        cut ? Json::object({{"reason", choice.ending == Ending::kAborted ? "abort" : "max_output_tokens"}}) : Json());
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
    const Part& part = choice.parts.back();
    custom_input_ = {};
    if (has_object_arguments(part)) return;
    send_item("response.output_item.added", choice, item_json(choice, choice.parts.size() - 1, false, {}));
    if (part.kind == Part::Kind::kCall) return;
    send(part_event(choice, "response.content_part.added").set("part", content_json(part, {})));
    if (is_summarized(part)) send(summary_event(choice, "part.added").set("part", summary_json(part)));
  }

  void extend_part(const Choice& choice, std::string_view text) override {
    const Part& part = choice.parts.back();
    const std::string delta = is_custom(part) ? custom_input_.advance(part.text) : std::string(text);
    if (delta.empty() || has_object_arguments(part)) return;
    Json event = part_event(choice, event_stem(part) + ".delta").set("delta", delta);
    if (part.kind == Part::Kind::kContent) {
      event.set("logprobs", job().logprobs ? logprobs_json(sorter_.take_parts(choice, false).content) : Json::list());
    }
    send(std::move(event));
    if (is_summarized(part)) send(summary_event(choice, "text.delta").set("delta", delta));
  }

  void close_part(const Choice& choice) override {
    const size_t index = choice.parts.size() - 1;
    const Part& part = choice.parts.back();
    if (job().logprobs) sorter_.take_parts(choice, true);
    const std::vector<ShownToken> tokens = answer_tokens(choice);
    Json done = part_event(choice, event_stem(part) + ".done");
    if (has_object_arguments(part)) {
      send_item("response.output_item.added", choice, item_json(choice, index, false, {}));
    } else if (part.kind == Part::Kind::kCall) {
      add_call(done, part);
      send(std::move(done));
    } else {
      done.set("text", part.text);
      if (part.kind == Part::Kind::kContent) done.set("logprobs", logprobs_json(tokens_of_part(tokens, index)));
      send(std::move(done));
      send(part_event(choice, "response.content_part.done")
               .set("part", content_json(part, tokens_of_part(tokens, index))));
    }
    if (is_summarized(part)) {
      send(summary_event(choice, "text.done").set("text", part.text));
      send(summary_event(choice, "part.done").set("part", summary_json(part)));
    }
    send_item("response.output_item.done", choice, finished_item(choice, index, tokens));
  }

  void close(const std::vector<Choice>& choices) override {
    const bool cut = is_cut(choices.front().ending);
    send(typed_json(cut ? "response.incomplete" : "response.completed", {{"response", whole(choices)}}));
  }

  void abort(const ApiError& error) override {
    const Json details = Json::object(
        {{"code", error.code().empty() ? "server_error" : error.code()}, {"message", valid_utf8(error.what())}});
    send(typed_json("response.failed", {{"response", unfinished_response("failed", details)}}));
  }

 private:
  [[nodiscard]] std::string_view item_type(const Part& part) const {
    if (part.kind == Part::Kind::kCall) return tools_.origin_of(part.name).call_type;
    return part.kind == Part::Kind::kContent ? "message" : "reasoning";
  }

  [[nodiscard]] bool is_custom(const Part& part) const { return item_type(part) == "custom_tool_call"; }
  [[nodiscard]] bool is_summarized(const Part& part) const {
    return summarizes_ && part.kind == Part::Kind::kReasoning;
  }

  // A built-in tool's call has no events for its arguments, so it is sent when it is whole.
  [[nodiscard]] bool has_object_arguments(const Part& part) const {
    return part.kind == Part::Kind::kCall && item_type(part) != "function_call" && !is_custom(part);
  }

  [[nodiscard]] std::string event_stem(const Part& part) const {
    if (part.kind == Part::Kind::kReasoning) return "response.reasoning_text";
    if (part.kind == Part::Kind::kContent) return "response.output_text";
    return is_custom(part) ? "response.custom_tool_call_input" : "response.function_call_arguments";
  }

  [[nodiscard]] std::string item_id(const Part& part, size_t index) const {
    const char* prefix = part.kind == Part::Kind::kContent ? "msg" : "rs";
    if (part.kind == Part::Kind::kCall) prefix = is_custom(part) ? "ctc" : "fc";
    return fmt::format("{}_{}{:04x}", prefix, id_, index);
  }

  // Of all parts so far, which are taken to be whole. None unless log-probabilities are asked for.
  [[nodiscard]] std::vector<ShownToken> answer_tokens(const Choice& choice) const {
    if (!job().logprobs) return {};
    return TokenSorter(service().tokenizer, job()).take_parts(choice, true).content;
  }

  static std::span<const ShownToken> tokens_of_part(std::span<const ShownToken> tokens, size_t index) {
    const auto range = std::ranges::equal_range(tokens, index, {}, &ShownToken::part);
    return {range.begin(), range.end()};
  }

  [[nodiscard]] Json logprobs_json(std::span<const ShownToken> tokens) const {
    return logprob_entries(service().tokenizer, job(), tokens);
  }

  static Json summary_json(const Part& part) { return typed_json("summary_text", {{"text", part.text}}); }

  [[nodiscard]] Json content_json(const Part& part, std::span<const ShownToken> tokens) const {
    if (part.kind == Part::Kind::kReasoning) return typed_json("reasoning_text", {{"text", part.text}});
    return typed_json("output_text",
                      {{"text", part.text}, {"annotations", Json::list()}, {"logprobs", logprobs_json(tokens)}});
  }

  void add_call(Json& object, const Part& part) const {
    const ToolOrigin origin = tools_.origin_of(part.name);
    if (has_object_arguments(part)) {
      const Json arguments = part.cut || !is_json(part.text) ? Json::object() : Json::verbatim(part.text);
      if (origin.call_type == "tool_search_call") {
        object.set("execution", "client").set("arguments", arguments);
      } else {
        object.set(origin.call_type == "shell_call" ? "action" : "operation", arguments);
      }
      return;
    }
    object.set("name", origin.name);
    if (!origin.space.empty()) object.set("namespace", origin.space);
    object.set(is_custom(part) ? "input" : "arguments", is_custom(part) ? CustomInput().advance(part.text) : part.text);
  }

  [[nodiscard]] Json item_json(const Choice& choice, size_t index, bool done,
                               std::span<const ShownToken> tokens) const {
    const Part& part = choice.parts[index];
    const char* status = part.cut ? "incomplete" : "completed";
    Json item = typed_json(item_type(part), {{"id", item_id(part, index)}, {"status", done ? status : "in_progress"}});
    if (part.kind == Part::Kind::kCall) {
      add_call(item.set("call_id", "call_" + part.id), part);
      return item;
    }
    if (part.kind == Part::Kind::kReasoning) {
      item.set("summary", done && summarizes_ ? Json::list().push(summary_json(part)) : Json::list());
      if (done && seals_) item.set("encrypted_content", sealed_reasoning(part.text));
    } else {
      item.set("role", "assistant");
    }
    return item.set("content", done ? Json::list().push(content_json(part, tokens)) : Json::list());
  }

  // It is stored before the client can learn that it is finished.
  [[nodiscard]] Json finished_item(const Choice& choice, size_t index, std::span<const ShownToken> tokens) const {
    if (store_ != nullptr) {
      store_->keep(caller_, item_id(choice.parts[index], index), item_json(choice, index, true, {}).text());
    }
    return item_json(choice, index, true, tokens_of_part(tokens, index));
  }

  [[nodiscard]] Json unfinished_response(std::string_view status, const Json& error) const {
    Json response = Json(head_)
                        .set("system_fingerprint", fingerprint())
                        .set("status", status)
                        .set("output", Json::list())
                        .set("error", error);
    for (const char* key : {"completed_at", "incomplete_details", "usage"}) response.set(key, Json());
    return response;
  }

  [[nodiscard]] Json item_event(const Choice& choice, std::string_view type) const {
    const size_t index = choice.parts.size() - 1;
    return typed_json(type, {{"item_id", item_id(choice.parts.back(), index)}, {"output_index", index}});
  }

  [[nodiscard]] Json part_event(const Choice& choice, std::string_view type) const {
    Json event = item_event(choice, type);
    if (choice.parts.back().kind != Part::Kind::kCall) event.set("content_index", 0);
    return event;
  }

  [[nodiscard]] Json summary_event(const Choice& choice, std::string_view ending) const {
    return item_event(choice, fmt::format("response.reasoning_summary_{}", ending)).set("summary_index", 0);
  }

  void send_item(std::string_view type, const Choice& choice, const Json& item) {
    send(typed_json(type, {{"output_index", choice.parts.size() - 1}, {"item", item}}));
  }

  void send_progress(std::string_view type) {
    send(typed_json(type, {{"response", unfinished_response("in_progress", Json())}}));
  }

  void send(Json event) { send_event(event.set("sequence_number", sequence_++)); }

  std::string id_ = fresh_id("");
  ToolSet tools_;
  ItemStore* store_;  // null if the request says not to store
  std::string caller_;
  bool summarizes_;
  bool seals_;
  Json head_;
  int sequence_ = 0;
  TokenSorter sorter_;  // of the deltas
  CustomInput custom_input_;
};

}  // namespace

std::unique_ptr<Dialect> read_response(const Call& call) {
  return std::make_unique<Responses>(call, read_response_input(call));
}

std::vector<Token> response_prompt(const Call& call) {
  ChatInput chat = read_response_input(call);
  return render_chat(call, chat).tokens;
}

}  // namespace lockstep
