#include "server/api/lookups.h"

#include "server/api/common_fields.h"
#include "server/api/openai.h"
#include "server/api/unserved_fields.h"
#include "server/limits/prompt_limits.h"

namespace lockstep {
namespace {

Json rendered_prompt(const Call& call, const std::vector<Token>& tokens) {
  return Json::object({{"model", call.body["model"].text_or(call.service.name)},
                       {"token_ids", Json::list_of(tokens)},
                       {"cache_salt", Json::text_or_null(call.body["cache_salt"].text_or(""))}});
}

std::vector<Token> raw_prompt_tokens(const Call& call) {
  const std::string text = call.body["prompt"].text();
  check_prompt_bytes(call.service, text.size(), "prompt");
  return call.service.tokenizer.encode(text,
                                       setting_of(call.body, {"add_special_tokens", "add_special"}).boolean_or(true));
}

// One object with the fields of both OpenAI and Anthropic.
Json model_json(const Service& service, const std::string& name, const std::string& fingerprint) {
  return Json::object(
      {{"id", name},
       {"object", "model"},
       {"created", service.started_at},
       {"owned_by", "lockstep"},
       {"max_model_len", service.engine.context()},
       {"system_fingerprint", fingerprint},
       {"type", "model"},
       {"display_name", name},
       {"created_at", iso_time(service.started_at)},
       {"lifecycle", "active"},
       {"input_modalities", service.sights ? Json::list({"text", "image", "video"}) : Json::list({"text"})},
       {"max_input_tokens", service.engine.context()},
       {"max_tokens", service.longest_reply()}});
}

}  // namespace

Json tokenize(const Call& call) {
  const Field& body = call.body;
  refuse_features(body, {"with_pieces"}, "is not served: send return_token_strs");
  if (!body["parse_special"].boolean_or(true)) body["parse_special"].refuse("is not served, unless it is true");
  const std::vector<Token> tokens = body["messages"] ? chat_completion_prompt(call) : raw_prompt_tokens(call);
  Json result = Json::object(
      {{"tokens", Json::list_of(tokens)}, {"count", tokens.size()}, {"max_model_len", call.service.engine.context()}});
  if (body["return_token_strs"].boolean_or(false)) {
    Json names = Json::list();
    for (const Token token : tokens) names.push(token_name(call.service.tokenizer, token));
    result.set("token_strs", names);
  }
  return result;
}

Json detokenize(const Call& call) {
  const std::vector<Token> tokens = call.body["tokens"].integers(0, call.service.vocabulary - 1);
  size_t bytes = 0;
  for (const Token token : tokens) bytes += call.service.tokenizer.bytes(token).size();
  check_prompt_bytes(call.service, bytes, "tokens");
  const bool skip_special = call.body["skip_special_tokens"].boolean_or(false);
  return Json::object({{"prompt", call.service.tokenizer.decode(tokens, skip_special)}});
}

Json tokenizer_info(const Call& call) {
  Json info = Json::object({{"vocab_size", call.service.vocabulary},
                            {"model_max_length", call.service.engine.context()},
                            {"chat_template", Json::text_or_null(valid_utf8(call.service.chat_template))}});
  for (const auto& [name, text] : call.service.tokenizer.named_tokens()) info.set(name, text);
  return info;
}

Json count_anthropic_tokens(const Call& call) {
  return Json::object({{"input_tokens", anthropic_prompt(call).size()}});
}

Json count_response_tokens(const Call& call) {
  return Json::object({{"object", "response.input_tokens"}, {"input_tokens", response_prompt(call).size()}});
}

Json render_chat_completion(const Call& call) { return rendered_prompt(call, chat_completion_prompt(call)); }

Json render_completion(const Call& call) {
  const std::unique_ptr<Dialect> completion = read_completion(call);
  Json prompts = Json::list();
  for (const ChatPrompt& prompt : completion->job().prompts) prompts.push(rendered_prompt(call, prompt.tokens));
  return prompts;
}

Json render_response(const Call& call) { return rendered_prompt(call, response_prompt(call)); }

// Any other name gives the model itself.
Json describe_model(const Call& call) {
  const Service& service = call.service;
  const std::shared_ptr<const Edition> edition = service.edition.get();
  const auto named = edition->adapters.find(call.request.path.substr(std::string_view("/v1/models/").size()));
  if (named == edition->adapters.end()) return model_json(service, service.name, service.fingerprint());
  return model_json(service, named->first, service.fingerprint(*edition->weights, named->second.get()));
}

Json list_models(const Call& call) {
  const Service& service = call.service;
  const std::shared_ptr<const Edition> edition = service.edition.get();
  Json models = Json::list({model_json(service, service.name, service.fingerprint())});
  for (const auto& [name, adapter] : edition->adapters)
    models.push(
        model_json(service, name, service.fingerprint(*edition->weights, adapter.get())).set("parent", service.name));
  return Json::object({{"object", "list"},
                       {"data", models},
                       {"has_more", false},
                       {"first_id", service.name},
                       {"last_id", edition->adapters.empty() ? service.name : edition->adapters.rbegin()->first}});
}

void report_health(const Call& call, Responder& responder) {
  const EngineStats stats = call.service.stats();
  const std::string& error = stats.fatal_error.empty() ? stats.unloaded_reason : stats.fatal_error;
  const bool healthy = error.empty();
  Json health = Json::object({{"status", healthy ? "ok" : "failed"},
                              {"running", stats.running},
                              {"waiting", stats.waiting},
                              {"lanes", stats.lanes},
                              {"pages_used", stats.pages_used},
                              {"pages_total", stats.pages_total}});
  if (!healthy) health.set("error", valid_utf8(error));
  responder.respond(healthy ? 200 : 503, kJsonType, health.text());
}

void report_metrics(const Call& call, Responder& responder) {
  responder.respond(200, "text/plain; version=0.0.4; charset=utf-8", metrics_text(call.service));
}

}  // namespace lockstep
