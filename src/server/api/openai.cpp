#include "server/api/openai.h"

#include <cmath>

#include "server/api/common_fields.h"
#include "server/training/routed_experts.h"

namespace lockstep {
namespace {

std::string name_of_bytes(Token token, std::string_view bytes, bool by_id) {
  if (by_id || bytes.empty()) return fmt::format("token_id:{}", token);
  std::string name = valid_utf8(bytes);
  if (name == bytes) return name;
  name = "bytes:";
  for (const char byte : bytes) name += fmt::format("\\x{:02x}", static_cast<unsigned char>(byte));
  return name;
}

Json token_entry(const Job& job, Drawn drawn, std::string_view bytes) {
  Json numbers = Json::list();
  for (const char byte : bytes) numbers.push(static_cast<unsigned char>(byte));
  return Json::object({{"token", name_of_bytes(drawn.token, bytes, job.names_tokens_by_id)},
                       {"logprob", logprob_json(drawn.logprob)},
                       {"bytes", numbers}});
}

const char* openai_error_type(int status) {
  if (status == 401) return "authentication_error";
  if (status == 429) return "rate_limit_error";
  return status < 500 ? "invalid_request_error" : "server_error";
}

}  // namespace

std::string token_name(const Tokenizer& tokenizer, Token token, bool by_id) {
  return name_of_bytes(token, tokenizer.bytes(token), by_id);
}

const char* finish_reason(Ending ending) {
  if (is_cut(ending)) return ending == Ending::kLength ? "length" : "abort";
  return ending == Ending::kToolCalls ? "tool_calls" : "stop";
}

Json logprob_json(float logprob) { return std::isfinite(logprob) ? logprob : -9999.0F; }

Json logprob_entries(const Tokenizer& tokenizer, const Job& job, std::span<const ShownToken> tokens) {
  Json entries = Json::list();
  for (const auto& [scored, bytes, part] : tokens) {
    Json top = Json::list();
    for (const Drawn& other : scored->top) top.push(token_entry(job, other, tokenizer.bytes(other.token)));
    entries.push(token_entry(job, {scored->token, scored->logprob}, bytes).set("top_logprobs", top));
  }
  return entries;
}

Json openai_error(const ApiError& error) {
  return Json::object({{"error", Json::object({{"message", valid_utf8(error.what())},
                                               {"type", openai_error_type(error.status())},
                                               {"param", Json::text_or_null(error.field())},
                                               {"code", Json::text_or_null(error.code())}})}});
}

int read_choice_count(const Field& body) {
  const Field field = setting_of(body, {"n", "n_cmpl", "num_return_sequences"});
  const int count = field ? field.integer(1, kMaxChoices) : 1;
  if (const Field best_of = body["best_of"]; best_of && best_of.integer(1) != count) {
    best_of.refuse("is not served, unless it equals n");
  }
  return count;
}

ChoicesDialect::ChoicesDialect(const Call& call, Job job, const Names& names)
    : Dialect(call.service, std::move(job)),
      include_usage_(call.body["stream_options"]["include_usage"].boolean_or(false)),
      sent_(this->job().prompts.size() * static_cast<size_t>(this->job().choices)) {
  const std::string id = fresh_id(names.id_prefix);
  const int64_t created = unix_seconds();
  const auto head = [&](std::string_view object) {
    return Json::object({{"id", id}, {"object", object}, {"created", created}, {"model", this->job().model}});
  };
  whole_head_ = head(names.whole);
  chunk_head_ = head(names.chunk);
}

Json ChoicesDialect::whole_reply(const std::vector<Choice>& choices, const Json& entries) const {
  Json reply = whole_head_;
  reply.set("system_fingerprint", fingerprint()).set("choices", entries).set("usage", usage_json(job(), choices));
  if (job().return_token_ids && job().prompt_field == "messages")
    reply.set("prompt_token_ids", Json::list_of(job().prompts.front().tokens));
  add_report(reply, choices.front());
  return reply;
}

Json ChoicesDialect::finished_entry(const Choice& choice, Json entry) const {
  entry.set("finish_reason", finish_reason(choice.ending));
  if (choice.ending == Ending::kStopString) entry.set("stop_reason", choice.stop_string);
  if (job().settings.notes_routes) entry.set("routed_experts", routes_as_npy(choice.outcome.routes, service().routes));
  if (job().stream) return entry;
  if (job().return_token_ids) entry.set("prompt_token_ids", Json::list_of(job().prompts[choice.prompt].tokens));
  if (sent_.size() > 1) add_report(entry, choice);
  return entry;
}

void ChoicesDialect::send_chunk(Json entry) {
  send_data(chunk_head().set("choices", Json::list().push(entry.set("finish_reason", Json()))).text());
}

void ChoicesDialect::send_last_chunk(const Choice& choice, Json entry) {
  Json chunk = chunk_head();
  chunk.set("choices", Json::list().push(finished_entry(choice, std::move(entry))));
  add_report(chunk, choice);
  send_data(chunk.text());
}

size_t ChoicesDialect::take_unsent(const Choice& choice) {
  return std::exchange(sent_[choice.index], choice.tokens.size());
}

void ChoicesDialect::close(const std::vector<Choice>& choices) {
  if (include_usage_)
    send_data(chunk_head().set("choices", Json::list()).set("usage", usage_json(job(), choices)).text());
  send_data("[DONE]");
}

void ChoicesDialect::abort(const ApiError& error) {
  send_data(openai_error(error).text());
  send_data("[DONE]");
}

Json usage_json(const Job& job, const std::vector<Choice>& choices) {
  const Usage usage = usage_of(job, choices);
  return Json::object({{"prompt_tokens", usage.prompt_tokens},
                       {"completion_tokens", usage.reply_tokens},
                       {"total_tokens", usage.prompt_tokens + usage.reply_tokens},
                       {"prompt_tokens_details", Json::object({{"cached_tokens", usage.cached_tokens}})},
                       {"completion_tokens_details", Json::object({{"reasoning_tokens", usage.reasoning_tokens}})}});
}

}  // namespace lockstep
