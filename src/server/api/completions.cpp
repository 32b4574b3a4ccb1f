// POST /v1/completions
#include <algorithm>

#include "server/api/common_fields.h"
#include "server/api/openai.h"
#include "server/api/unserved_fields.h"
#include "server/limits/prompt_limits.h"

namespace lockstep {
namespace {

constexpr size_t kMaxRepliesInRequest = 4096;

// A prompt is a string or a list of ids, and the field holds one or a list of them.
std::vector<Field> prompt_fields(const Field& field) {
  const std::optional<Field> first = field.first_item();
  if (field.is_text() || (first && first->is_number())) return {field};
  if (!first) field.expected("a string, a list of token ids, or a list of either");
  return field.items();
}

Job read_completion_job(const Call& call) {
  const Field& body = call.body;
  refuse_conversation_fields(body);
  Job job = read_job(call);
  job.choices = read_choice_count(body);
  if (const Field logprobs = body["logprobs"]; logprobs.is_boolean()) {
    job.logprobs = logprobs.boolean();
  } else if (logprobs) {
    job.logprobs = true;
    job.settings.top_logprobs = logprobs.integer(0, kMaxTopLogprobs);
  }
  if (const Field top = body["top_logprobs"]; top && !top.equals(0)) {
    job.logprobs = true;
    job.settings.top_logprobs = std::max(job.settings.top_logprobs, top.integer(0, kMaxTopLogprobs));
  }
  job.settings.score_prompt = job.logprobs && body["echo"].boolean_or(false);

  job.prompt_field = "prompt";
  const std::vector<Field> prompts = prompt_fields(body["prompt"]);
  if (prompts.size() * static_cast<size_t>(job.choices) > kMaxRepliesInRequest) {
    body["prompt"].refuse(fmt::format("and n ask for more than {} replies", kMaxRepliesInRequest));
  }
  job.prompts = read_raw_prompts(call, prompts, body["add_special_tokens"].boolean_or(true));
  const AnswerFormat format = read_answer_format(body);
  set_grammar(job, format.spec, compile_grammar(call, format.spec, format.field));
  add_end_tokens(call.service, job);
  return job;
}

// The four lists of a completion's `logprobs`.
class LogprobColumns {
 public:
  // `characters` of the choice's text come before these tokens. It is moved past them.
  LogprobColumns(const Tokenizer& tokenizer, bool by_id, int64_t& characters)
      : tokenizer_(tokenizer), by_id_(by_id), characters_(characters) {}

  void add_unscored(Token token) { add(token, Json(), Json(), true); }

  void add(const Scored& scored, bool shown) {
    Json top = Json::object();
    for (const Drawn& other : scored.top)
      top.set(token_name(tokenizer_, other.token, by_id_), logprob_json(other.logprob));
    if (std::ranges::find(scored.top, scored.token, &Drawn::token) == scored.top.end()) {
      top.set(token_name(tokenizer_, scored.token, by_id_), logprob_json(scored.logprob));
    }
    add(scored.token, logprob_json(scored.logprob), top, shown);
  }

  [[nodiscard]] Json json() const {
    return Json::object(
        {{"tokens", names_}, {"token_logprobs", logprobs_}, {"top_logprobs", tops_}, {"text_offset", offsets_}});
  }

 private:
  void add(Token token, const Json& logprob, const Json& top, bool shown) {
    names_.push(token_name(tokenizer_, token, by_id_));
    logprobs_.push(logprob);
    tops_.push(top);
    offsets_.push(characters_);
    const auto starts_character = [](char byte) { return (static_cast<unsigned char>(byte) & 0xC0) != 0x80; };
    if (shown) characters_ += std::ranges::count_if(tokenizer_.bytes(token), starts_character);
  }

  const Tokenizer& tokenizer_;
  bool by_id_;
  int64_t& characters_;
  Json names_ = Json::list();
  Json logprobs_ = Json::list();
  Json tops_ = Json::list();
  Json offsets_ = Json::list();
};

class Completions final : public ChoicesDialect {
 public:
  explicit Completions(const Call& call)
      : ChoicesDialect(call, read_completion_job(call), {"cmpl-", "text_completion", "text_completion"}),
        echo_(call.body["echo"].boolean_or(false)),
        streams_(job().prompts.size() * static_cast<size_t>(job().choices)) {}

  [[nodiscard]] Json whole(const std::vector<Choice>& choices) const override {
    Json entries = Json::list();
    for (const Choice& choice : choices) {
      Progress all{.unsent_text = choice.text_of(Part::Kind::kContent)};
      entries.push(finished_entry(choice, entry(choice, 0, all)));
    }
    return whole_reply(choices, entries);
  }

  void extend_part(const Choice& choice, std::string_view text) override { streams_[choice.index].unsent_text += text; }

  // A chunk a round, even where its tokens give no text yet: clients time the first token by it.
  void end_round(const Choice& choice) override {
    send_chunk(entry(choice, take_unsent(choice), streams_[choice.index]));
  }

  void finish(const Choice& choice) override {
    send_last_chunk(choice, entry(choice, take_unsent(choice), streams_[choice.index]));
  }

 private:
  struct Progress {
    std::string unsent_text;
    bool begun = false;
    int64_t characters = 0;
  };

  // With the choice's tokens from `first` on, after the echo if that is still owed.
  [[nodiscard]] Json entry(const Choice& choice, size_t first, Progress& progress) const {
    const bool echo = !std::exchange(progress.begun, true) && echo_;
    std::string text = echo ? service().tokenizer.decode(job().prompts[choice.prompt].tokens) : "";
    text += std::exchange(progress.unsent_text, {});
    Json result =
        Json::object({{"index", choice.index},
                      {"text", text},
                      {"logprobs", job().logprobs ? logprobs_json(choice, first, echo, progress.characters) : Json()}});
    if (job().return_token_ids) result.set("token_ids", Json::list_of(choice.token_ids(first)));
    return result;
  }

  Json logprobs_json(const Choice& choice, size_t first, bool echo, int64_t& characters) const {
    const Tokenizer& tokenizer = service().tokenizer;
    LogprobColumns columns(tokenizer, job().names_tokens_by_id, characters);
    if (echo) {
      columns.add_unscored(job().prompts[choice.prompt].tokens.front());
      for (const Scored& scored : choice.prompt_scores) columns.add(scored, true);
    }
    for (const Scored& scored : std::span(choice.tokens).subspan(first)) {
      columns.add(scored, !job().reply.skip_special_tokens || !tokenizer.is_special(scored.token));
    }
    return columns.json();
  }

  bool echo_;
  std::vector<Progress> streams_;
};

}  // namespace

std::unique_ptr<Dialect> read_completion(const Call& call) { return std::make_unique<Completions>(call); }

}  // namespace lockstep
