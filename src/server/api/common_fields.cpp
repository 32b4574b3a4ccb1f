#include "server/api/common_fields.h"

#include <algorithm>
#include <charconv>
#include <limits>
#include <map>

#include "checkpoint/settings/generation_defaults.h"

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

SamplingSettings read_sampling(const Call& call) {
  const Field& body = call.body;
  SamplingSettings sampling = call.service.sampling;
  read_real(body["temperature"], 0, kMaxTemperature, sampling.temperature);
  read_real(body["top_p"], 0, 1, sampling.top_p);
  read_real(body["min_p"], 0, 1, sampling.min_p);
  read_real(body["repetition_penalty"], 0.01, 100, sampling.repetition_penalty);
  read_real(body["frequency_penalty"], -2, 2, sampling.frequency_penalty);
  read_real(body["presence_penalty"], -2, 2, sampling.presence_penalty);
  if (const Field top_k = body["top_k"]) sampling.top_k = top_k.integer(-1);
  sampling.top_k = std::clamp(sampling.top_k, 0, call.service.vocabulary);
  const Field seed = body["seed"];
  sampling.seed = seed ? seed.wrapped_integer() : call.request.default_seed.value_or(fresh_bits() >> 1);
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

std::vector<std::string> read_stop_strings(const Field& field) {
  if (field && !field.is_text() && !field.is_list()) field.expected("a string or a list of strings");
  const std::vector<Field> items = field.is_text() ? std::vector{field} : field.items();
  if (items.size() > kMaxStopStrings) field.refuse(fmt::format("holds more than {} strings", kMaxStopStrings));
  std::vector<std::string> strings;
  for (const Field& item : items) {
    std::string text = item.text();
    if (text.size() > kMaxStopBytes) item.refuse(fmt::format("is longer than {} bytes", kMaxStopBytes));
    if (!text.empty()) strings.push_back(std::move(text));
  }
  return strings;
}

void read_limits(const Call& call, const Field& max_tokens, Request& settings) {
  settings.max_tokens =
      max_tokens ? max_tokens.integer(0) : call.service.options.max_tokens.value_or(call.service.engine.context());
  settings.min_tokens = call.service.recommended.min_new_tokens;
  if (const Field min_tokens = call.body["min_tokens"]) {
    settings.min_tokens = min_tokens.integer(0);
    if (max_tokens && settings.min_tokens > settings.max_tokens) {
      min_tokens.expected(fmt::format("at most {}, which is {}", max_tokens.path(), settings.max_tokens));
    }
  }
  settings.max_tokens = std::min(settings.max_tokens, call.service.engine.context());
  if (const Field ids = call.body["stop_token_ids"]) {
    settings.stop_tokens = ids.integers(0, call.service.vocabulary - 1);
    if (settings.stop_tokens.size() > kMaxStopTokens) ids.refuse(fmt::format("holds more than {} ids", kMaxStopTokens));
  }
}

void set_answer(AnswerFormat& format, const Field& field, GrammarSpec::Answer answer, std::string source = {}) {
  if (!format.field.empty()) field.refuse(fmt::format("cannot be used together with {}", format.field));
  format.field = field.path();
  format.spec.answer = answer;
  format.spec.source = std::move(source);
}

void read_typed_format(const Field& field, AnswerFormat& format) {
  const std::string type = field["type"].text();
  if (type == "json_object") {
    set_answer(format, field, GrammarSpec::Answer::kJsonObject);
  } else if (type == "json_schema") {
    const Field schema = field["json_schema"]["schema"].otherwise(field["schema"]);
    set_answer(format, field, GrammarSpec::Answer::kJsonSchema, schema.require_object().json());
  } else if (type != "text") {
    field["type"].expected("text, json_object or json_schema");
  }
}

}  // namespace

Job read_job(const Call& call, const Field& max_tokens, const Field& stop) {
  const Field& body = call.body;
  refuse_features(body, {"use_beam_search", "prompt_logprobs", "guided_grammar", "allowed_token_ids", "bad_words"});
  Job job;
  job.model = body["model"].text_or(call.service.name);
  job.stream = body["stream"].boolean_or(false);
  job.ignore_eos = body["ignore_eos"].boolean_or(false);
  job.return_token_ids = body["return_token_ids"].boolean_or(false);
  job.mark_drafts = body["mark_drafts"].boolean_or(false);
  job.reply.stop = stop ? read_stop_strings(stop) : call.service.recommended.stop_strings;
  job.reply.skip_special_tokens = body["skip_special_tokens"].boolean_or(true);

  Request& settings = job.settings;
  read_limits(call, max_tokens, settings);
  settings.sampling = read_sampling(call);
  settings.logit_bias = read_logit_bias(body["logit_bias"], call.service);
  settings.draft = body["draft"].boolean_or(true);
  settings.cache = body["cache"].boolean_or(true);
  settings.cache_salt = body["cache_salt"].text_or("");
  return job;
}

void refuse_features(const Field& body, std::initializer_list<std::string_view> fields, std::string_view reason) {
  for (const std::string_view name : fields) {
    const Field field = body[name];
    const bool empty = field.is_list() ? !field.first_item() : field.any_text().empty();
    if (!empty && field.json() != "false") field.refuse(reason);
  }
}

void add_end_tokens(const Service& service, Job& job) {
  // Nothing may follow a grammar's last token, so there ignore_eos only puts the end off.
  if (job.ignore_eos && !job.grammar) return;
  job.settings.stop_tokens.insert(job.settings.stop_tokens.end(), service.end_tokens.begin(), service.end_tokens.end());
}

void forbid_token(Request& settings, Token token) {
  auto& biases = settings.logit_bias;
  std::erase_if(biases, [&](const auto& bias) { return bias.first == token; });
  biases.emplace(std::ranges::upper_bound(biases, token, {}, &std::pair<Token, float>::first), token,
                 -std::numeric_limits<float>::infinity());
}

AnswerFormat read_answer_format(const Field& body, const Field& format) {
  using Answer = GrammarSpec::Answer;
  AnswerFormat answer;
  if (format) read_typed_format(format, answer);
  // Clients that were written for vLLM use its two generations of names.
  const Field structured = body["structured_outputs"];
  refuse_features(structured, {"grammar", "structural_tag"});
  if (const Field object = structured["json_object"]; object.boolean_or(false)) {
    set_answer(answer, object, Answer::kJsonObject);
  }
  if (const Field schema = structured["json"].otherwise(body["guided_json"])) {
    set_answer(answer, schema, Answer::kJsonSchema, schema.any_text());
  }
  if (const Field regex = body["regex"].otherwise(structured["regex"]).otherwise(body["guided_regex"])) {
    set_answer(answer, regex, Answer::kRegex, regex.text());
  }
  if (const Field choices = body["choices"].otherwise(structured["choice"]).otherwise(body["guided_choice"])) {
    set_answer(answer, choices, Answer::kChoices);
    for (const Field& choice : choices.items()) answer.spec.choices.push_back(choice.text());
    if (answer.spec.choices.empty()) choices.expected("a list of one string or more");
  }
  return answer;
}

std::shared_ptr<const Grammar> compile_grammar(const Service& service, const GrammarSpec& spec,
                                               const std::string& field) {
  if (spec.answer == GrammarSpec::Answer::kFree && spec.calls.empty()) return nullptr;
  try {
    return service.grammars.compile(spec);
  } catch (const Error& error) {
    throw ApiError(400, fmt::format("{}: {}", field, error.what()), field);
  }
}

}  // namespace lockstep
