#include "diagnostics/verify/equalities.h"

#include <algorithm>

#include "base/error.h"
#include "diagnostics/verify/comparisons.h"
#include "diagnostics/verify/tracer.h"
#include "engine/memory/model_place.h"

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

// Half of the prompts get an image near the start, and two frames near the end. The frames are the same in all.
std::vector<PlacedPicture> choose_pictures(int tokens, int most_rows, size_t specimen) {
  const ImageSize image = tokens < 128 ? ImageSize{2 * kRowSide, 5 * kRowSide} : ImageSize{11 * kRowSide, 7 * kRowSide};
  const ImageSize frame{3 * kRowSide, 2 * kRowSide};
  if (specimen % 2 != 0 || tokens < 32 || image.pixels() / kRowPixels > most_rows) return {};
  return {{3, random_picture(image, 1, specimen)}, {tokens - 8, random_picture(frame, 2, 0)}};
}

std::vector<Specimen> make_specimens(Engine& engine, std::span<const PromptChoice> prompts, const ModelInfo& model) {
  std::vector<Specimen> specimens;
  for (const PromptChoice& prompt : prompts) {
    std::vector<Token> tokens = random_tokens(prompt.tokens, model.vocabulary, specimens.size());
    specimens.push_back(make_specimen(engine, std::move(tokens), prompt.settings,
                                      choose_pictures(prompt.tokens, model.picture_rows, specimens.size())));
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
    const auto specimens = make_specimens(engine, prompts.first(difference.specimen + 1), model.info());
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

// So few that a round's rows choose more, unless the host has no room for the rest.
ExpertSplit smaller_cache(const ModelSurvey& survey, const DeviceInfo& device, int kept_before) {
  const ExpertSizes& experts = survey.info.experts;
  const size_t spare = spare_host_bytes(device);
  const auto most_away = static_cast<int>(std::min<size_t>(
      (spare - std::min(spare, survey.info.embedding_bytes)) / (experts.bytes / experts.count), experts.count));
  const int kept = std::max({std::min(experts.count / 16, kept_before / 2), experts.count - most_away, 1});
  return {std::min(kept, kept_before), experts.count - std::min(kept, kept_before), survey.info.layers};
}

Finding check_small_card(Backend& backend, const ExpertSizes experts, const EngineOptions& served,
                         const VerifyOptions& options, std::span<const Specimen> specimens) {
  const int before = experts.count - experts.split.away;
  Model& model = options.reload(
      [&](const ModelSurvey& survey, const DeviceInfo& device) { return smaller_cache(survey, device, before); });
  const int kept = model.info().experts.split.kept;
  if (!model.info().experts.split || kept == before)
    return {.shortfall = "the host has no room for more of the experts"};
  Finding finding = compare_small_card(backend, model, served, specimens);
  finding.exercised =
      fmt::format("{} of each layer's experts on the GPU, against {}: {}", kept, before, finding.exercised);
  return finding;
}

Finding check_one_rank(int ranks, const EngineOptions& served, const VerifyOptions& options,
                       std::span<const Specimen> specimens) {
  std::optional<Engine> engine;
  try {
    const auto [backend, model] = options.reload_alone();
    engine.emplace(backend, model, served);
  } catch (const Error& error) {
    return {.shortfall = fmt::format("one rank cannot run it: {}", error.what())};
  }
  return {compare_alone_again(*engine, specimens).difference,
          fmt::format("{} prompts on one rank, against {} ranks", specimens.size(), ranks)};
}

}  // namespace

const char* verdict_word(Verdict verdict) {
  if (verdict == Verdict::kEqual) return "equal";
  return verdict == Verdict::kUnverified ? "unverified" : "DIFFERS";
}

std::vector<EqualityRow> verify_equalities(Backend& backend, Model& model, const EngineOptions& engine_options,
                                           const VerifyOptions& options) {
  const auto note = [&](const std::string& text) { options.note ? options.note(text) : void(); };
  ModelInfo info = model.info();
  info.expert_cache.reset();  // it must go when the model does
  EngineOptions served = engine_options;
  served.prompt_cache_dir.clear();
  // Left to itself, the engine may find that drafts do not pay on this machine, and make none.
  served.drafts = served.drafts.value_or(kVerifiedDrafts);
  auto engine = std::make_unique<Engine>(backend, model, served);
  const int context = engine->context();
  const int needed = std::max(options.long_prompt, 1) + kSpecimenReplyTokens;
  if (context < needed) fail("the check needs a context of {} tokens, but there is room for {}", needed, context);

  const int past_budget = std::max(info.index_budget + kPastBudget, backend.device.info().is_host ? 0 : kLongOnDevice);
  const std::vector<PromptChoice> prompts = choose_prompts(past_budget, options.long_prompt, context);
  note(fmt::format("{} prompts of 1 to {} random tokens{}, greedy and sampled, with replies of {}", prompts.size(),
                   prompts.back().tokens, info.picture_rows > 0 ? ", some with pictures" : "", kSpecimenReplyTokens));
  const std::vector<Specimen> specimens = make_specimens(*engine, prompts, info);

  std::vector<EqualityRow> rows;
  const auto add_row = [&](const char* name, Finding finding, const Comparison* traced = nullptr) {
    if (finding.shortfall.empty() && prompts.back().tokens <= info.index_budget) {
      finding.shortfall =
          fmt::format("a context of {} holds no prompt past the indexer's budget of {}", context, info.index_budget);
    }
    EqualityRow row{name, Verdict::kEqual, finding.exercised};
    if (const auto& difference = finding.difference) {
      const PromptChoice& prompt = prompts[difference->specimen];
      row.verdict = Verdict::kDiffers;
      row.detail = fmt::format("token {} differs after a {} prompt of {}", difference->position,
                               prompt.settings.temperature > 0 ? "sampled" : "greedy", prompt.tokens);
      if (traced != nullptr) {
        note(fmt::format("{}: {}; tracing it", name, row.detail));
        engine.reset();
        row.detail += "; " + trace_difference(backend, model, served, *traced, prompts, *difference);
      }
    } else if (!finding.shortfall.empty()) {
      row = {name, Verdict::kUnverified, finding.shortfall};
    }
    if (options.show) options.show(row);
    rows.push_back(std::move(row));
  };
  for (const Comparison& comparison : kComparisons) {
    if (!engine) engine = std::make_unique<Engine>(backend, model, served);
    add_row(comparison.name, comparison.run(*engine, served, specimens), &comparison);
  }
  engine.reset();
  served.prompt_cache_dir = engine_options.prompt_cache_dir;
  add_row("restored = fresh", compare_restored(backend, model, served, specimens));
  served.prompt_cache_dir.clear();
  if (options.reload && can_split_experts(info, backend.device.info()))
    add_row("small card = large card", check_small_card(backend, info.experts, served, options, specimens));
  if (options.reload_alone && backend.place.ranks > 1)
    add_row("several GPUs = one", check_one_rank(backend.place.ranks, served, options, specimens));
  return rows;
}

}  // namespace lockstep
