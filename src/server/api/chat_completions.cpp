// POST /v1/chat/completions
#include "server/api/chat_input.h"
#include "server/api/conversation/turns.h"
#include "server/api/openai.h"

namespace lockstep {
namespace {

ChatInput read_chat_input(const Call& call) {
  ChatInput chat = begin_chat(call, "messages", ToolStyle::kChat);
  read_messages(call.body["messages"], chat);
  end_chat(call.body, chat);
  return chat;
}

Job read_chat_job(const Call& call) {
  const Field& body = call.body;
  Job job = read_job(call);
  job.choices = read_choice_count(body);
  if (const Field top = body["top_logprobs"]) job.settings.top_logprobs = top.integer(0, kMaxTopLogprobs);
  job.logprobs = body["logprobs"].boolean_or(false) || job.settings.top_logprobs > 0;
  ChatInput chat = read_chat_input(call);
  prepare_chat(call, chat, job);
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
      : ChoicesDialect(call, read_chat_job(call), {"chatcmpl-", "chat.completion", "chat.completion.chunk"}),
        sorters_(static_cast<size_t>(job().choices), TokenSorter(call.service.tokenizer, job())) {}

  [[nodiscard]] Json whole(const std::vector<Choice>& choices) const override {
    Json entries = Json::list();
    for (const Choice& choice : choices) {
      TokenSorter sorter(service().tokenizer, job());
      const Json logprobs = logprobs_json(choice, sorter, true);
      entries.push(finished_entry(choice, entry(choice, "message", message_json(choice), logprobs, 0)));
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
    Json chunk = delta_entry(choice, delta, false);
    if (job().mark_drafts) chunk.set("from_draft", part.from_draft);
    send_chunk(std::move(chunk));
  }

  void end_round(const Choice& choice) override {
    if (has_unsent(choice) && (job().logprobs || job().return_token_ids)) send_delta(choice, Json::object());
  }

  void finish(const Choice& choice) override { send_last_chunk(choice, delta_entry(choice, Json::object(), true)); }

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

  // Of the tokens that `sorter` has not given yet.
  [[nodiscard]] Json logprobs_json(const Choice& choice, TokenSorter& sorter, bool finished) const {
    if (!job().logprobs) return {};
    const SortedTokens tokens = sorter.take(choice, finished);
    const auto entries = [&](const auto& list) { return logprob_entries(service().tokenizer, job(), list); };
    const bool has_reasoning = !tokens.reasoning.empty() && !job().hides_reasoning;
    if (job().stream && !has_reasoning && tokens.content.empty() && tokens.other.empty()) return {};
    Json logprobs = Json::object();
    if (has_reasoning) logprobs.set("reasoning_content", entries(tokens.reasoning));
    logprobs.set("content", entries(tokens.content));
    if (!tokens.other.empty()) logprobs.set("other", entries(tokens.other));
    return logprobs;
  }

  Json delta_entry(const Choice& choice, const Json& delta, bool finished) {
    return entry(choice, "delta", delta, logprobs_json(choice, sorters_[choice.index], finished), take_unsent(choice));
  }

  // With the choice's tokens from `first` on.
  [[nodiscard]] Json entry(const Choice& choice, std::string_view key, const Json& message, const Json& logprobs,
                           size_t first) const {
    Json result = Json::object({{"index", choice.index}, {key, message}, {"logprobs", logprobs}});
    if (job().return_token_ids) result.set("token_ids", Json::list_of(choice.token_ids(first)));
    return result;
  }

  void send_delta(const Choice& choice, const Json& delta) { send_chunk(delta_entry(choice, delta, false)); }

  static Json call_delta(const Part& part, Json call) {
    return Json::object({{"tool_calls", Json::list().push(call.set("index", part.call))}});
  }

  std::vector<TokenSorter> sorters_;  // for each choice
};

}  // namespace

std::unique_ptr<Dialect> read_chat_completion(const Call& call) { return std::make_unique<ChatCompletions>(call); }

std::vector<Token> chat_completion_prompt(const Call& call) {
  ChatInput chat = read_chat_input(call);
  return render_chat(call, chat).tokens;
}

}  // namespace lockstep
