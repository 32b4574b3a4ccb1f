#include "server/training/token_routes.h"

#include <algorithm>

#include "server/api/common_fields.h"
#include "server/api/openai.h"
#include "server/api/unserved_fields.h"
#include "server/limits/prompt_limits.h"
#include "server/training/routed_experts.h"

namespace lockstep {
namespace {

// Its settings stand in `sampling_params`, under the names that completions use.
Job read_token_job(const Call& call, const Field& prompt, const Field& model, bool wants_routes) {
  const Field& body = call.body;
  const Field settings = body["sampling_params"];
  refuse_features(body, {"stream", "features", "image_data", "audio_data", "input_embeds", "token_ids_logprob",
                         "return_hidden_states", "custom_logit_processor"});
  Job job = read_job({call.service, call.request, settings, call.caller, call.check_client}, model);
  job.stream = false;
  job.choices = read_choice_count(settings);
  job.settings.cache_salt = body["cache_salt"].text_or(job.settings.cache_salt);
  if (wants_routes || body["return_routed_experts"].boolean_or(false))
    ask_for_routes(call.service, body["return_routed_experts"], job);
  job.prompt_field = prompt.path();
  job.prompts = read_raw_prompts(call, {prompt}, true);
  const AnswerFormat format = read_answer_format(settings);
  set_grammar(job, format.spec, compile_grammar(call, format.spec, format.field));
  add_end_tokens(call.service, job);
  return job;
}

class WholeDialect : public Dialect {
 public:
  void extend_part(const Choice& /*choice*/, std::string_view /*text*/) final {}
  void close(const std::vector<Choice>& /*choices*/) final {}
  void abort(const ApiError& /*error*/) final {}

 protected:
  using Dialect::Dialect;
};

class VllmGeneration final : public WholeDialect {
 public:
  explicit VllmGeneration(const Call& call)
      : WholeDialect(call.service, read(call)), id_(call.body["request_id"].text_or(fresh_id("generate-"))) {
    if (const Field start = call.body["sampling_params"]["routed_experts_prompt_start"])
      routes_start_ = start.integer(0);
    if (call.service.options.routed_experts == "prime-rl") routes_start_ = routes_start_.value_or(0);
  }

  [[nodiscard]] Json whole(const std::vector<Choice>& choices) const override {
    Json entries = Json::list();
    for (const Choice& choice : choices) entries.push(entry(choice));
    Json reply =
        Json::object({{"request_id", id_},
                      {"model", job().model},
                      {"system_fingerprint", fingerprint()},
                      {"choices", entries},
                      {"prompt_logprobs", job().settings.score_prompt ? prompt_scores(choices.front()) : Json()},
                      {"usage", usage_json(job(), choices)}});
    add_report(reply, choices.front());
    return reply;
  }

 private:
  static Job read(const Call& call) {
    const Field settings = call.body["sampling_params"];
    const ServiceOptions& options = call.service.options;
    Job job = read_token_job(call, call.body["token_ids"], call.body["model"],
                             settings["routed_experts_prompt_start"] || !options.routed_experts.empty());
    job.settings.logprobs_mode = options.logprobs_mode.value_or(LogprobsMode::kProcessed);
    job.settings.score_prompt = static_cast<bool>(settings["prompt_logprobs"]);
    for (const Field& count : {settings["logprobs"], settings["prompt_logprobs"]}) {
      job.logprobs = job.logprobs || count;
      if (count) job.settings.top_logprobs = std::max(job.settings.top_logprobs, count.integer(0, kMaxTopLogprobs));
    }
    return job;
  }

  static Json scored(Drawn drawn) {
    return Json::object({{"token", fmt::format("token_id:{}", drawn.token)},
                         {"token_id", drawn.token},
                         {"logprob", logprob_json(drawn.logprob)}});
  }

  [[nodiscard]] Json entry(const Choice& choice) const {
    Json content = Json::list();
    for (const Scored& token : choice.tokens) {
      Json top = Json::list();
      for (const Drawn other : token.top) top.push(scored(other));
      content.push(scored({token.token, token.logprob}).set("top_logprobs", top));
    }
    Json result = Json::object({{"index", choice.index},
                                {"token_ids", Json::list_of(choice.token_ids())},
                                {"finish_reason", finish_reason(choice.ending)},
                                {"logprobs", job().logprobs ? Json::object({{"content", content}}) : Json()}});
    if (const std::vector<uint16_t>& routes = choice.outcome.routes; job().settings.notes_routes) {
      result.set("routed_experts", routes_start_ ? routes_as_object(routes, service().routes, *routes_start_)
                                                 : routes_as_npy(routes, service().routes));
    }
    if (job().choices > 1) add_report(result, choice);
    return result;
  }

  // Trainers read only a map's first entry. A token's rank is known only among the best.
  static Json prompt_scores(const Choice& choice) {
    Json maps = Json::list({Json()});
    for (const Scored& token : choice.prompt_scores) {
      const auto rank_of = [&](Token id) {
        const auto found = std::ranges::find(token.top, id, &Drawn::token);
        return found == token.top.end() ? Json() : Json(found - token.top.begin() + 1);
      };
      Json map = Json::object();
      const auto add = [&](Drawn drawn) {
        map.set(std::to_string(drawn.token),
                Json::object({{"logprob", logprob_json(drawn.logprob)}, {"rank", rank_of(drawn.token)}}));
      };
      add({token.token, token.logprob});
      for (const Drawn other : token.top) {
        if (other.token != token.token) add(other);
      }
      maps.push(map);
    }
    return maps;
  }

  std::string id_;
  std::optional<int> routes_start_;
};

class SglangGeneration final : public WholeDialect {
 public:
  explicit SglangGeneration(const Call& call) : WholeDialect(call.service, read(call)) {}

  [[nodiscard]] Json whole(const std::vector<Choice>& choices) const override {
    Json entries = Json::list();
    for (const Choice& choice : choices) entries.push(entry(choice));
    return choices.size() == 1 ? entry(choices.front()) : entries;
  }

 private:
  static Job read(const Call& call) {
    const Field& body = call.body;
    const Field adapter = body["lora_path"];
    Job job = read_token_job(call, body["input_ids"].otherwise(body["text"]), adapter, false);
    if (adapter && !job.settings.adapter) adapter.refuse("names no adapter that is loaded");
    if (const Field start = body["logprob_start_len"]; start && !start.equals(-1))
      start.refuse("is not served, unless it is -1: /inference/v1/generate scores a prompt");
    job.logprobs = body["return_logprob"].boolean_or(false);
    job.settings.logprobs_mode = LogprobsMode::kTempered;
    if (const Field top = body["top_logprobs_num"]) job.settings.top_logprobs = top.integer(0, kMaxTopLogprobs);
    return job;
  }

  [[nodiscard]] Json scored(Drawn drawn) const {
    return Json::list({logprob_json(drawn.logprob), drawn.token, token_name(service().tokenizer, drawn.token)});
  }

  [[nodiscard]] Json entry(const Choice& choice) const {
    const std::string reason = finish_reason(choice.ending);
    Json meta = Json::object({{"id", fresh_id("")},
                              {"finish_reason", Json::object({{"type", reason}})},
                              {"prompt_tokens", job().prompts.front().tokens.size()},
                              {"completion_tokens", choice.tokens.size()},
                              {"cached_tokens", choice.cached_tokens},
                              {"weight_version", choice.outcome.weights.back().version->label},
                              {"system_fingerprint", fingerprint()}});
    Json own = Json::list();
    Json tops = Json::list();
    for (const Scored& token : choice.tokens) {
      Json top = Json::list();
      for (const Drawn other : token.top) top.push(scored(other));
      own.push(scored({token.token, token.logprob}));
      tops.push(top);
    }
    if (job().logprobs) meta.set("output_token_logprobs", own);
    if (job().logprobs && job().settings.top_logprobs > 0) meta.set("output_top_logprobs", tops);
    if (job().settings.notes_routes) meta.set("routed_experts", routes_as_int32(choice.outcome.routes));
    Json result = Json::object({{"text", choice.text_of(Part::Kind::kContent)},
                                {"output_ids", Json::list_of(choice.token_ids())},
                                {"meta_info", meta}});
    add_report(result, choice);
    return result;
  }
};

}  // namespace

std::unique_ptr<Dialect> read_vllm_generation(const Call& call) { return std::make_unique<VllmGeneration>(call); }
std::unique_ptr<Dialect> read_sglang_generation(const Call& call) { return std::make_unique<SglangGeneration>(call); }

}  // namespace lockstep
