#include "server/api/common_fields.h"

#include <algorithm>
#include <charconv>
#include <limits>
#include <map>

#include "checkpoint/settings/generation_defaults.h"
#include "server/api/unserved_fields.h"

namespace lockstep {
namespace {

constexpr size_t kMaxStopStrings = 256;
constexpr size_t kMaxStopBytes = 4096;
constexpr size_t kMaxStopTokens = 256;
constexpr double kMaxTemperature = 1e6;

template <typename Real>
void read_real(const Field& field, double least, double most, Real& target) {
  if (field) target = static_cast<Real>(field.number(least, most));
}

std::vector<Field> spellings_of(const Field& body, std::initializer_list<std::string_view> names) {
  std::vector<Field> fields;
  for (const Field& place : {body, body["options"]}) {
    for (const std::string_view name : names) {
      if (const Field field = place[name]) fields.push_back(field);
    }
  }
  return fields;
}

SamplingSettings read_sampling(const Call& call) {
  const Field& body = call.body;
  SamplingSettings sampling = call.service.sampling;
  read_real(setting_of(body, {"temperature"}), 0, kMaxTemperature, sampling.temperature);
  read_real(setting_of(body, {"top_p"}), 0, 1, sampling.top_p);
  read_real(setting_of(body, {"min_p"}), 0, 1, sampling.min_p);
  read_real(setting_of(body, {"repetition_penalty", "repeat_penalty", "rep_pen"}), 0.01, 100,
            sampling.repetition_penalty);
  read_real(setting_of(body, {"frequency_penalty"}), -2, 2, sampling.frequency_penalty);
  read_real(setting_of(body, {"presence_penalty"}), -2, 2, sampling.presence_penalty);
  if (!body["do_sample"].boolean_or(true)) sampling.temperature = 0;
  if (const Field top_k = setting_of(body, {"top_k"})) sampling.top_k = top_k.integer(-1);
  sampling.top_k = std::clamp(sampling.top_k, 0, call.service.vocabulary);
  const Field seed = setting_of(body, {"seed", "random_seed", "sampling_seed"});
  sampling.seed =
      seed && !seed.equals(-1) ? seed.wrapped_integer() : call.request.default_seed.value_or(fresh_bits() >> 1);

  const bool penalized =
      sampling.repetition_penalty != 1 || sampling.frequency_penalty != 0 || sampling.presence_penalty != 0;
  for (const Field& window : spellings_of(body, {"repeat_last_n", "repetition_context_size", "repetition_penalty_range",
                                                 "penalty_range", "rep_pen_range"})) {
    if (penalized && !window.equals(-1)) window.refuse("is not served, unless it is -1: penalties count every token");
  }
  return sampling;
}

std::vector<std::pair<Token, float>> read_logit_bias(const Field& field, const Service& service) {
  const int vocabulary = service.vocabulary;
  std::map<Token, float> biases = service.recommended.biases;
  for (const auto& [key, bias] : field.members()) {
    Token token = 0;
    const auto [stop, error] = std::from_chars(key.data(), key.data() + key.size(), token);
    if (error != std::errc() || stop != key.data() + key.size() || token < 0 || token >= vocabulary) {
      field.refuse(
          fmt::format("takes token ids from 0 to {} as keys, not '{}'", vocabulary - 1, valid_utf8(key.substr(0, 40))));
    }
    biases[token] = static_cast<float>(bias.number(-100, 100));
  }
  return {biases.begin(), biases.end()};
}

std::vector<std::string> read_stop_strings(const Field& body, const Service& service) {
  const auto fields =
      spellings_of(body, {"stop", "stop_sequences", "stop_sequence", "stop_strings", "stopping_strings"});
  if (fields.empty()) return service.recommended.stop_strings;
  std::vector<std::string> strings;
  for (const Field& field : fields) {
    if (!field.is_text() && !field.is_list()) field.expected("a string or a list of strings");
    const std::vector<Field> items = field.is_text() ? std::vector{field} : field.items();
    if (items.size() > kMaxStopStrings) field.refuse(fmt::format("holds more than {} strings", kMaxStopStrings));
    for (const Field& item : items) {
      std::string text = item.text();
      if (text.size() > kMaxStopBytes) item.refuse(fmt::format("is longer than {} bytes", kMaxStopBytes));
      if (!text.empty() && std::ranges::find(strings, text) == strings.end()) strings.push_back(std::move(text));
    }
    if (strings.size() > kMaxStopStrings) field.refuse(fmt::format("makes more than {} stop strings", kMaxStopStrings));
  }
  return strings;
}

void read_limits(const Call& call, Request& settings) {
  const std::optional<Field> max_tokens = token_limit_of(call.body);
  settings.max_tokens =
      max_tokens ? max_tokens->integer(0) : call.service.options.max_tokens.value_or(call.service.engine.context());
  settings.min_tokens = call.service.recommended.min_new_tokens;
  if (const Field min_tokens = setting_of(call.body, {"min_tokens", "min_new_tokens"})) {
    settings.min_tokens = min_tokens.integer(0);
    if (max_tokens && settings.min_tokens > settings.max_tokens) {
      min_tokens.expected(fmt::format("at most {}, which is {}", max_tokens->path(), settings.max_tokens));
    }
  }
  settings.max_tokens = std::min(settings.max_tokens, call.service.longest_reply());
  if (const Field ids = call.body["stop_token_ids"]) {
    settings.stop_tokens = ids.integers(0, call.service.vocabulary - 1);
    if (settings.stop_tokens.size() > kMaxStopTokens) ids.refuse(fmt::format("holds more than {} ids", kMaxStopTokens));
  }
}

void set_answer(AnswerFormat& format, const Field& field, GrammarSpec::Answer answer, std::string source = {}) {
  using Answer = GrammarSpec::Answer;
  GrammarSpec& spec = format.spec;
  // Clients that are written for several servers say one thing in several ways.
  const bool repeats = spec.answer == answer && answer != Answer::kChoices && spec.source == source;
  if (repeats || (answer == Answer::kJsonObject && spec.answer == Answer::kJsonSchema)) return;
  const bool narrows = answer == Answer::kJsonSchema && spec.answer == Answer::kJsonObject;
  if (!format.field.empty() && !narrows) field.refuse(fmt::format("cannot be used together with {}", format.field));
  format.field = field.path();
  spec.answer = answer;
  spec.source = std::move(source);
}

void read_typed_format(const Field& field, AnswerFormat& format) {
  const std::string type = field["type"].text();
  const Field nested = field["json_schema"];
  const Field schema = nested["schema"].otherwise(field["schema"]);
  if (type == "json_schema" || (type == "json_object" && !schema.is_empty())) {
    set_answer(format, field, GrammarSpec::Answer::kJsonSchema, schema.require_object().json());
  } else if (type == "json_object") {
    if (!nested.is_empty()) schema.expected("an object");
    set_answer(format, field, GrammarSpec::Answer::kJsonObject);
  } else if (type != "text") {
    field["type"].expected("text, json_object or json_schema");
  } else if (!schema.is_empty()) {
    field["type"].expected("json_schema, since there is a schema");
  }
}

// Ollama's: the word json, or a schema.
void read_bare_format(const Field& field, AnswerFormat& format) {
  if (field.is_object()) return set_answer(format, field, GrammarSpec::Answer::kJsonSchema, field.json());
  if (field.any_text() == "json") return set_answer(format, field, GrammarSpec::Answer::kJsonObject);
  if (!field.is_empty() && field.any_text() != "text") field.expected("json or a schema");
}

}  // namespace

Field setting_of(const Field& body, std::initializer_list<std::string_view> names) {
  const std::vector<Field> fields = spellings_of(body, names);
  if (fields.empty()) return body[*names.begin()];
  constexpr double kAny = std::numeric_limits<double>::infinity();
  for (const Field& other : fields) {
    if (other.spelling() == fields[0].spelling()) continue;
    if (other.is_number() && fields[0].equals(other.number(-kAny, kAny))) continue;
    other.refuse(fmt::format("disagrees with {}: send one of them", fields[0].path()));
  }
  return fields[0];
}

std::optional<Field> token_limit_of(const Field& body) {
  std::vector<Field> limits = spellings_of(body, {"max_completion_tokens", "max_output_tokens", "max_new_tokens",
                                                  "max_tokens_to_sample", "n_predict", "num_predict"});
  // OpenAI's newer name replaces its older one. Every other limit holds beside them.
  const Field newer = body["max_completion_tokens"];
  if (const Field older = setting_of(body, {"max_tokens"}); older && (!newer || newer.equals(-1))) {
    limits.push_back(older);
  }
  // llama.cpp and Ollama write -1 for no limit, and -2 for the room that is left.
  std::erase_if(limits, [](const Field& limit) { return limit.equals(-1) || limit.equals(-2); });
  if (limits.empty()) return std::nullopt;
  const auto tokens = [](const Field& limit) { return limit.integer(0); };
  return *std::ranges::min_element(limits, {}, tokens);
}

void ask_for_routes(const Service& service, const Field& field, Job& job) {
  if (service.routes.layers == 0) field.refuse("is not served by a model without experts");
  job.settings.notes_routes = true;
}

Job read_job(const Call& call, const Field& model) {
  const Field& body = call.body;
  const auto any_is_true = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::any_of(spellings_of(body, names), &Field::boolean);
  };
  refuse_unserved_fields(body);
  Job job;
  job.model = model.text_or(call.service.name);
  const std::shared_ptr<const Edition> edition = call.service.edition.get();
  job.weights = edition->weights;
  job.cache_epoch = edition->cache_salt;
  if (const auto named = edition->adapters.find(job.model); named != edition->adapters.end()) {
    job.settings.adapter = named->second;
  } else if (edition->has_had_adapters && job.model != call.service.name) {
    throw ApiError(404, "model names neither the model nor an adapter that is loaded: /v1/models lists them",
                   model.path(), "model_not_found");
  }
  job.settings.logprobs_mode = call.service.options.logprobs_mode.value_or(LogprobsMode::kRaw);
  if (const Field routes = body["return_routed_experts"]; routes.boolean_or(false))
    ask_for_routes(call.service, routes, job);
  job.stream = body["stream"].boolean_or(false);
  job.ignore_eos = any_is_true({"ignore_eos", "ban_eos_token"});
  job.keeps_stop = any_is_true({"include_stop_str_in_output", "no_stop_trim"});
  job.return_token_ids = any_is_true({"return_token_ids", "return_prompt_token_ids", "return_tokens"});
  job.names_tokens_by_id = body["return_tokens_as_token_ids"].boolean_or(false);
  job.mark_drafts = body["mark_drafts"].boolean_or(false);
  if (body["truncation"].any_text() == "auto") job.unserved_cut = "truncation";
  job.reply.stop = read_stop_strings(body, call.service);
  job.reply.skip_special_tokens = body["skip_special_tokens"].boolean_or(true);

  Request& settings = job.settings;
  read_limits(call, settings);
  settings.sampling = read_sampling(call);
  settings.logit_bias = read_logit_bias(body["logit_bias"], call.service);
  settings.draft = body["draft"].boolean_or(true);
  settings.cache = body["cache"].otherwise(body["cache_prompt"]).boolean_or(true);
  settings.cache_salt = body["cache_salt"].text_or("");
  return job;
}

void add_end_tokens(const Service& service, Job& job) {
  // Nothing may follow a grammar's last token, so there ignore_eos only puts the end off.
  if (job.ignore_eos && !job.grammar) return;
  job.settings.stop_tokens.insert(job.settings.stop_tokens.end(), service.end_tokens.begin(), service.end_tokens.end());
}

void set_grammar(Job& job, const GrammarSpec& spec, std::shared_ptr<const Grammar> grammar) {
  job.grammar = std::move(grammar);
  if (spec.answer == GrammarSpec::Answer::kFree && !spec.call_required) return;
  job.reply.stop = {};
  job.settings.stop_tokens.clear();
}

void forbid_token(Request& settings, Token token) {
  auto& biases = settings.logit_bias;
  std::erase_if(biases, [&](const auto& bias) { return bias.first == token; });
  biases.emplace(std::ranges::upper_bound(biases, token, {}, &std::pair<Token, float>::first), token,
                 -std::numeric_limits<float>::infinity());
}

AnswerFormat read_answer_format(const Field& body) {
  using Answer = GrammarSpec::Answer;
  AnswerFormat answer;
  for (const Field& format :
       {body["response_format"], body["text"]["format"], body["output_config"]["format"], body["output_format"]}) {
    if (format) read_typed_format(format, answer);
  }
  read_bare_format(setting_of(body, {"format"}), answer);
  // Clients that were written for vLLM use its two generations of names.
  const Field structured = body["structured_outputs"];
  if (const Field object = structured["json_object"]; object.boolean_or(false)) {
    set_answer(answer, object, Answer::kJsonObject);
  }
  for (const Field& schema : {structured["json"], body["guided_json"], body["json_schema"]}) {
    if (schema) set_answer(answer, schema, Answer::kJsonSchema, schema.any_text());
  }
  for (const Field& regex : {body["regex"], structured["regex"], body["guided_regex"], body["regex_pattern"]}) {
    if (regex) set_answer(answer, regex, Answer::kRegex, regex.text());
  }
  for (const Field& grammar : {body["grammar"], structured["grammar"], body["guided_grammar"], body["ebnf"]}) {
    if (!grammar.is_empty()) set_answer(answer, grammar, Answer::kGbnf, grammar.text());
  }
  for (const Field& choices : {body["choices"], structured["choice"], body["guided_choice"]}) {
    if (!choices) continue;
    std::vector<std::string> texts;
    for (const Field& choice : choices.items()) texts.push_back(choice.text());
    if (texts.empty()) choices.expected("a list of one string or more");
    if (texts == answer.spec.choices) continue;
    set_answer(answer, choices, Answer::kChoices);
    answer.spec.choices = std::move(texts);
  }
  return answer;
}

std::shared_ptr<const Grammar> compile_grammar(const Call& call, const GrammarSpec& spec, const std::string& field) {
  if (spec.answer == GrammarSpec::Answer::kFree && spec.calls.empty()) return nullptr;
  try {
    return call.service.grammars.compile(spec, call.check_client);
  } catch (const ApiError&) {
    throw;
  } catch (const Error& error) {
    throw refusal_by("the grammar compiler", field, error);
  }
}

}  // namespace lockstep
