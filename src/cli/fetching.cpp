#include "cli/fetching.h"

#include <numeric>

#include "backends/cpu/cpu.h"
#include "base/error.h"
#include "base/log.h"
#include "base/progress.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/hub/hub.h"
#include "checkpoint/hub/hub_cache.h"
#include "engine/round/workspace.h"
#include "models/model.h"
#include "text/tokenizer/tokenizer.h"

namespace lockstep {
namespace {

ModelSurvey survey_with_tokenizer(Checkpoint& checkpoint, const Backend& backend) {
  ModelSurvey survey = survey_model(checkpoint, backend);
  const Tokenizer tokenizer(checkpoint.tokenizer_json(), checkpoint.tokenizer_config_json());
  return survey;
}

// Empty if it fits.
std::string refusal_of(const ModelPreview& preview, const ServeFlags& flags, const Backend& backend) {
  Checkpoint checkpoint(preview, flags.given_files());
  checkpoint.limit_picture_rows(flags.engine.picture_rows);
  const ModelSurvey survey = survey_with_tokenizer(checkpoint, backend);
  return place_model(backend, survey, flags.engine, backend.device.info()).forecast.refusal;
}

}  // namespace

std::filesystem::path pull_checked(const std::string& name) {
  const HubModel model = pull_model(name, [](const ModelPreview& preview) {
    const std::unique_ptr<Backend> backend = make_cpu_backend(1);
    // A tower that is not served still leaves a model that is.
    Checkpoint checkpoint(preview, {.sees = false});
    checkpoint.limit_picture_rows(0);
    survey_with_tokenizer(checkpoint, *backend);
  });
  return model.gguf ? model.gguf->model : model.snapshot;
}

void fetch_checked(const std::string& model) {
  if (needs_download(model)) pull_checked(model);
}

void fetch_fitting(const ServeFlags& flags, const Backend& backend) {
  if (!needs_download(flags.model)) return;
  try {
    pull_model(flags.model, [&](const ModelPreview& preview) {
      const std::string reason = refusal_of(preview, flags, backend);
      if (reason.empty()) return;
      fail("{} would not fit, so its weights were not downloaded (`lockstep pull` gets them anyway): {}", flags.model,
           reason);
    });
  } catch (const GgufChoiceNeeded& needed) {
    offer_choice(needed, flags, backend);
  }
}

// A file's size does not tell, since a table stays on the disk and experts may stay on the host. Each header takes
// megabytes, so only those are read that a search for the largest model that fits comes by.
void offer_choice(const GgufChoiceNeeded& needed, const ServeFlags& flags, const Backend& backend) {
  const std::vector<GgufEntry>& models = needed.models;
  const HubName name = parse_hub_name(flags.model).value_or(HubName{});
  std::vector<std::string> verdicts(models.size());
  std::vector<size_t> open(models.size());
  std::iota(open.begin(), open.end(), 0);
  while (!open.empty()) {
    const auto middle = open.begin() + std::ssize(open) / 2;
    auto settled = std::ranges::subrange(middle, middle + 1);
    std::string verdict;
    try {
      const std::string choice = fmt::format("{}@{}:{}", name.repository, name.revision, models[*middle].files.front());
      const bool fits = refusal_of(preview_model(choice), flags, backend).empty();
      verdict = fits ? "fits" : "does not fit";
      settled = fits ? std::ranges::subrange(open.begin(), middle + 1) : std::ranges::subrange(middle, open.end());
    } catch (const Error& error) {
      verdict = error.what();
    }
    for (const size_t index : settled) verdicts[index] = verdict;
    open.erase(settled.begin(), settled.end());
  }
  for (size_t index = 0; index < models.size(); ++index)
    log_info("{:>10}  {:<14} {}", format_bytes(models[index].size_bytes), models[index].label, verdicts[index]);
  fail("{} the list is above, for {}", needed.lead, backend.device.info().name);
}

}  // namespace lockstep
