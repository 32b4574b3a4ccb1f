#include "server/batch/staleness.h"

#include <algorithm>
#include <array>
#include <map>

#include "base/error.h"
#include "server/json/field.h"

namespace lockstep {
namespace {

// The body of a line that is a request, or an empty one.
class LineBody {
 public:
  explicit LineBody(const BatchLine* line) : document_(line != nullptr ? std::string_view(line->text) : "{}") {}

  [[nodiscard]] Field fields() const { return Field(document_)["body"]; }

  // Whether it makes the default of that name count for nothing.
  [[nodiscard]] bool overrides(std::string_view setting) const {
    if (setting != "max_tokens") return static_cast<bool>(fields()[setting]);
    return std::ranges::any_of(std::array{"max_tokens", "max_completion_tokens", "max_output_tokens"},
                               [&](const char* name) {
                                 const Field limit = fields()[name];
                                 return limit.is_number() && !limit.json().starts_with('-');
                               });
  }

  // Plain turns and sampling settings, whose meaning no release changes.
  [[nodiscard]] bool is_plain() const {
    static constexpr std::array<std::string_view, 15> kPlainFields = {"model",
                                                                      "messages",
                                                                      "prompt",
                                                                      "input",
                                                                      "temperature",
                                                                      "top_p",
                                                                      "top_k",
                                                                      "min_p",
                                                                      "seed",
                                                                      "max_tokens",
                                                                      "return_token_ids",
                                                                      "n",
                                                                      "max_output_tokens",
                                                                      "enable_thinking",
                                                                      "max_completion_tokens"};
    const auto is_known = [](const auto& member) { return std::ranges::count(kPlainFields, member.first) > 0; };
    const auto is_plain_turn = [](const Field& turn) {
      return turn.is_object() && turn.members().size() == 2 && turn["content"].is_text();
    };
    const Field turns = fields()["messages"].otherwise(fields()["input"]);
    return std::ranges::all_of(fields().members(), is_known) && fields()["seed"].json() != "-1" &&
           (!turns.is_list() || std::ranges::all_of(turns.items(), is_plain_turn));
  }

 private:
  JsonDocument document_;
};

template <typename Value>
Json json_or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

std::string shown_setting(const Field& value) { return value ? value.any_text() : "not given"; }

std::string difference_of_settings(const EarlierReply& reply, const Field& now) {
  const JsonDocument document(reply.record->settings);
  const Field before(document);
  for (const auto& [name, value] : now["defaults"].members()) {
    const Field earlier = before["defaults"][name];
    const bool same = earlier.is_number() && value.is_number() ? std::stod(earlier.json()) == std::stod(value.json())
                                                               : earlier.json() == value.json();
    if (same || (!earlier && !value) || LineBody(reply.line).overrides(name)) continue;
    std::string flag = "--" + name;
    std::ranges::replace(flag, '_', '-');
    return fmt::format("{} was {}, and is now {}", flag, shown_setting(earlier), shown_setting(value));
  }
  if (before["model_fingerprint"].json() == now["model_fingerprint"].json()) return {};
  return fmt::format("the model was {} with the fingerprint {}, and is now {} with {}", before["model"].any_text(),
                     before["model_fingerprint"].any_text(), now["model"].text(), now["model_fingerprint"].text());
}

// What its own length tells of a record that states no settings.
std::string difference_of_limit(const EarlierReply& reply, const Service& service) {
  const BatchRecord& record = *reply.record;
  if (record.choices != 1 || reply.line == nullptr || LineBody(reply.line).overrides("max_tokens")) return {};
  const std::optional<int> limit = service.options.max_tokens;
  const int64_t room = service.engine.context() - record.prompt_tokens;
  if (limit && record.reply_tokens > *limit) return fmt::format("the reply is longer than --max-tokens {}", *limit);
  if (!record.cut || record.reply_tokens >= std::min<int64_t>(room, limit.value_or(service.engine.context())))
    return {};
  return "the reply was cut by a lower --max-tokens or --context";
}

// A fingerprint ends with the device and the version of its arithmetic.
std::string_view arithmetic_of(std::string_view fingerprint) {
  return fingerprint.substr(std::min(fingerprint.find('-', std::string_view("fp-").size()), fingerprint.size()));
}

// `group` has one fingerprint, of a kind that says too little and that this build cannot compute. With equal arithmetic
// the same model gives every reply again. With other arithmetic it still gives nearly every short one.
std::string difference_by_trial(const std::vector<EarlierReply*>& group, const Service& service,
                                const std::function<BatchRecord(const BatchLine&)>& run_again) {
  constexpr size_t kTrials = 4;
  constexpr int64_t kShortReplyTokens = 128;
  const bool exact = arithmetic_of(group.front()->record->fingerprint) == arithmetic_of(service.fingerprint());
  std::vector<const EarlierReply*> usable;
  std::string other_name;
  for (const EarlierReply* reply : group) {
    if (reply->line == nullptr) continue;
    const LineBody body(reply->line);
    if (!body.overrides("model") && reply->record->model != service.name) other_name = reply->record->model;
    const BatchRecord& record = *reply->record;
    // The same model now goes on to an answer from there.
    const bool ended_in_reasoning = !record.cut && record.reply_tokens - record.reasoning_tokens <= record.choices;
    if (body.is_plain() && !ended_in_reasoning && (exact || record.reply_tokens <= kShortReplyTokens)) {
      usable.push_back(reply);
    }
  }
  const size_t trials = std::min(kTrials, usable.size());
  size_t unequal = 0;
  for (size_t trial = 0; trial < trials; ++trial) {
    const EarlierReply& reply = *usable[trial * usable.size() / trials];
    const BatchRecord again = run_again(*reply.line);
    if (!again.failed && again.token_sha256 != reply.record->token_sha256) ++unequal;
  }
  if (!other_name.empty() && (unequal > 0 || trials == 0)) {
    return fmt::format("the model was {}, and is now {}", other_name, service.name);
  }
  if (unequal == 0 || (!exact && unequal < trials)) return {};
  return "the model or a default has changed, since lines that were run again gave other replies";
}

}  // namespace

Json batch_settings(const Service& service) {
  const ServiceOptions& flags = service.options;
  return Json::object({{"model", service.name},
                       {"model_fingerprint", service.model_fingerprint()},
                       {"context", service.engine.context()},
                       {"defaults", Json::object({{"max_tokens", json_or_null(flags.max_tokens)},
                                                  {"temperature", json_or_null(flags.temperature)},
                                                  {"top_p", json_or_null(flags.top_p)},
                                                  {"top_k", json_or_null(flags.top_k)},
                                                  {"min_p", json_or_null(flags.min_p)},
                                                  {"repetition_penalty", json_or_null(flags.repetition_penalty)},
                                                  {"frequency_penalty", json_or_null(flags.frequency_penalty)},
                                                  {"presence_penalty", json_or_null(flags.presence_penalty)},
                                                  {"reasoning_effort", Json::text_or_null(flags.reasoning_effort)},
                                                  {"max_tokens_cap", json_or_null(flags.max_tokens_cap)},
                                                  {"thinking", json_or_null(flags.thinking)}})}});
}

void compare_requests(std::vector<EarlierReply>& replies) {
  for (EarlierReply& reply : replies) {
    const BatchLine* line = reply.line;
    if (line == nullptr) continue;
    const bool same = line->id == reply.record->id || line->digest == reply.record->request_digest;
    if (!same || !line->problem.empty()) reply.difference = "the line's url or body has changed";
  }
}

void compare_settings(std::vector<EarlierReply>& replies, const Service& service,
                      const std::function<BatchRecord(const BatchLine&)>& run_again) {
  const Json settings = batch_settings(service);
  const JsonDocument now(settings.text());
  std::map<std::string, std::vector<EarlierReply*>> unstated;  // by fingerprint
  for (EarlierReply& reply : replies) {
    const BatchRecord& record = *reply.record;
    if (!reply.difference.empty() || record.settings == settings.text()) continue;
    const bool stated = !record.settings.empty();
    reply.difference = stated ? difference_of_settings(reply, Field(now)) : difference_of_limit(reply, service);
    if (!stated && reply.difference.empty() && record.choices > 0) unstated[record.fingerprint].push_back(&reply);
  }
  for (const auto& [fingerprint, group] : unstated) {
    const std::string difference = difference_by_trial(group, service, run_again);
    for (EarlierReply* reply : group) reply->difference = difference;
  }
}

bool lacked_context(const BatchRecord& record, const Service& service) {
  if (!record.cut || record.settings.empty()) return false;
  const JsonDocument settings(record.settings);
  const int context = Field(settings)["context"].integer(0);
  return context < service.engine.context() && record.prompt_tokens + record.reply_tokens >= context;
}

}  // namespace lockstep
