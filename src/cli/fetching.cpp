#include "cli/fetching.h"

#include "backends/cpu/cpu.h"
#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/hub/hub.h"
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

}  // namespace

std::filesystem::path pull_checked(const std::string& name) {
  return pull_model(name, [](const ModelPreview& preview) {
    const std::unique_ptr<Backend> backend = make_cpu_backend(1);
    Checkpoint checkpoint(preview);
    checkpoint.limit_picture_rows(0);  // a tower that is not served still leaves a model that is
    survey_with_tokenizer(checkpoint, *backend);
  });
}

void fetch_checked(const std::string& model) {
  if (needs_download(model)) pull_checked(model);
}

void fetch_fitting(const std::string& model, const Backend& backend, const EngineOptions& options) {
  if (!needs_download(model)) return;
  pull_model(model, [&](const ModelPreview& preview) {
    Checkpoint checkpoint(preview);
    checkpoint.limit_picture_rows(options.picture_rows);
    const ModelSurvey survey = survey_with_tokenizer(checkpoint, backend);
    const std::string reason = place_model(backend, survey, options, backend.device.info()).forecast.refusal;
    if (reason.empty()) return;
    fail("{} would not fit, so its weights were not downloaded (`lockstep pull` gets them anyway): {}", model, reason);
  });
}

}  // namespace lockstep
