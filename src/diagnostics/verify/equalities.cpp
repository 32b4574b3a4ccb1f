#include "diagnostics/verify/equalities.h"

#include <algorithm>

#include "base/error.h"
#include "diagnostics/verify/comparisons.h"
#include "diagnostics/verify/tracer.h"

namespace lockstep {
namespace {

constexpr int kPastBudget = 150;        // enough for the indexer to drop many blocks
constexpr int kLongOnDevice = 2200;     // a GPU has kernels that only passes this wide reach
constexpr int kTracedPositions = 2600;  // before a difference
constexpr int kVerifiedDrafts = 4;

constexpr SamplingSettings kGreedySpecimen{.temperature = 0};
constexpr SamplingSettings kNarrowSpecimen{.temperature = 1, .top_p = 0.95, .seed = 7, .top_k = 20};
constexpr SamplingSettings kWideSpecimen{.temperature = 0.9, .top_p = 0.98, .seed = 11};

struct PromptChoice {
  int tokens = 0;
  SamplingSettings settings;
};

std::vector<PromptChoice> choose_prompts(int past_budget, int long_prompt, int context) {
  std::vector<PromptChoice> prompts = {
      {1, kWideSpecimen},    {6, kGreedySpecimen},           {37, kNarrowSpecimen},
      {59, kGreedySpecimen}, {past_budget, kGreedySpecimen}, {past_budget + 1, kWideSpecimen}};
  if (long_prompt > 0) prompts.push_back({long_prompt, kNarrowSpecimen});
  for (PromptChoice& prompt : prompts) prompt.tokens = std::min(prompt.tokens, context - kSpecimenReplyTokens);
  std::ranges::stable_sort(prompts, {}, &PromptChoice::tokens);
  return prompts;
}

std::vector<Specimen> make_specimens(Engine& engine, std::span<const PromptChoice> prompts, int vocabulary) {
  std::vector<Specimen> specimens;
  for (const PromptChoice& prompt : prompts) {
    std::vector<Token> tokens = random_tokens(prompt.tokens, vocabulary, specimens.size());
    specimens.push_back(make_specimen(engine, std::move(tokens), prompt.settings));
  }
  return specimens;
}

// Runs a comparison again, on the prompts up to the one that differed, with every op's output hashed.
std::string trace_difference(Backend& backend, Model& model, EngineOptions options, const Comparison& comparison,
                             std::span<const PromptChoice> prompts, const Finding::Difference& difference) {
  Tracer tracer(backend, model, std::max(difference.position - kTracedPositions, 0));
  options.make_round = {};  // every pass must call the same ops
  Finding again;
  {
    Engine engine(tracer.backend(), tracer.model(), options);
    const auto specimens = make_specimens(engine, prompts.first(difference.specimen + 1), model.info().vocabulary);
    again = comparison.run(engine, options, specimens);
  }
  if (const auto& first = tracer.first_difference()) {
    const std::string layer =
        first->layer < model.info().layers ? fmt::format("layer {}", first->layer) : "after the last layer";
    return fmt::format("first at position {}, {}, op {}", first->position, layer, first->op);
  }
  if (again.difference) {
    return fmt::format("first at position {}, after the last layer, op sample", again.difference->position - 1);
  }
  return "it did not come back with ops run one at a time, which points to a race or to a recorded pass";
}

}  // namespace

const char* verdict_word(Verdict verdict) {
  if (verdict == Verdict::kEqual) return "equal";
  return verdict == Verdict::kUnverified ? "unverified" : "DIFFERS";
}

std::vector<EqualityRow> verify_equalities(Backend& backend, Model& model, const EngineOptions& engine_options,
                                           const VerifyOptions& options) {
  const auto note = [&](const std::string& text) { options.note ? options.note(text) : void(); };
  const ModelInfo& info = model.info();
  EngineOptions served = engine_options;
  // Left to itself, the engine may find that drafts do not pay on this machine, and make none.
  served.drafts = served.drafts.value_or(kVerifiedDrafts);
  auto engine = std::make_unique<Engine>(backend, model, served);
  const int context = engine->context();
  const int needed = std::max(options.long_prompt, 1) + kSpecimenReplyTokens;
  if (context < needed) fail("the check needs a context of {} tokens, but there is room for {}", needed, context);

  const int past_budget = std::max(info.index_budget + kPastBudget, backend.device.info().is_host ? 0 : kLongOnDevice);
  const std::vector<PromptChoice> prompts = choose_prompts(past_budget, options.long_prompt, context);
  note(fmt::format("{} prompts of 1 to {} random tokens, greedy and sampled, with replies of {}", prompts.size(),
                   prompts.back().tokens, kSpecimenReplyTokens));
  const std::vector<Specimen> specimens = make_specimens(*engine, prompts, info.vocabulary);

  std::vector<EqualityRow> rows;
  for (const Comparison& comparison : kComparisons) {
    if (!engine) engine = std::make_unique<Engine>(backend, model, served);
    Finding finding = comparison.run(*engine, served, specimens);
    if (finding.shortfall.empty() && prompts.back().tokens <= info.index_budget) {
      finding.shortfall =
          fmt::format("a context of {} holds no prompt past the indexer's budget of {}", context, info.index_budget);
    }
    EqualityRow row{comparison.name, Verdict::kEqual, finding.exercised};
    if (const auto& difference = finding.difference) {
      const PromptChoice& prompt = prompts[difference->specimen];
      const std::string where = fmt::format("token {} differs after a {} prompt of {}", difference->position,
                                            prompt.settings.temperature > 0 ? "sampled" : "greedy", prompt.tokens);
      note(fmt::format("{}: {}; tracing it", comparison.name, where));
      engine.reset();
      row.verdict = Verdict::kDiffers;
      row.detail = where + "; " + trace_difference(backend, model, served, comparison, prompts, *difference);
    } else if (!finding.shortfall.empty()) {
      row = {comparison.name, Verdict::kUnverified, finding.shortfall};
    }
    if (options.show) options.show(row);
    rows.push_back(std::move(row));
  }
  return rows;
}

}  // namespace lockstep
