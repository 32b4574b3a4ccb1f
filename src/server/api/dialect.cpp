#include "server/api/dialect.h"

#include "base/fingerprint.h"

namespace lockstep {
namespace {

double ratio_or_zero(double above, double below) { return below > 0 ? above / below : 0; }

}  // namespace

void Dialect::send_event(const Json& event) {
  const std::string_view type = std::string_view(event.text()).substr(std::string_view(R"({"type":")").size());
  events_.append("event: ").append(type.substr(0, type.find('"'))).append("\n");
  send_data(event.text());
}

void Dialect::add_report(Json& object, const Choice& choice) const {
  const Outcome& outcome = choice.outcome;
  const std::vector<Token> ids = choice.token_ids();
  const std::string sha = token_sha256(ids);
  // The first token comes of reading the prompt, not of a round of decoding.
  const double decoded = ids.empty() ? 0 : static_cast<double>(ids.size() - 1);

  Json reply = Json::object({{"token_sha256", sha},
                             {"token_sha", sha.substr(0, kTokenShaDigits)},
                             {"seed", choice.seed},
                             {"tokens_per_second", ratio_or_zero(decoded, outcome.decode_seconds)},
                             {"time_to_first_token", choice.first_token_seconds},
                             {"prefill_seconds", outcome.prefill_seconds}});
  Json versions = Json::list();
  for (const auto& [first_token, version] : outcome.weights)
    versions.push(Json::object({{"version", version->label}, {"first_token", first_token}}));
  reply.set("weight_version", outcome.weights.back().version->label).set("weight_versions", versions);
  if (job_.return_token_ids) reply.set("token_ids", Json::list_of(ids));
  object.set("tensorfold", reply);
  Json drafts = Json::object({{"rounds", outcome.rounds},
                              {"drafted", outcome.drafted},
                              {"accepted", outcome.accepted},
                              {"acceptance_rate", ratio_or_zero(outcome.accepted, outcome.drafted)},
                              {"tokens_per_round", ratio_or_zero(decoded, outcome.rounds)}});
  if (job_.mark_drafts) {
    Json marks = Json::list();
    for (const Scored& token : choice.tokens) marks.push(token.from_draft);
    drafts.set("from_draft", marks);
  }
  object.set("speculative", drafts);
}

}  // namespace lockstep
