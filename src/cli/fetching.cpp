#include "cli/fetching.h"

#include "backends/cpu/cpu.h"
#include "base/error.h"
#include "base/progress.h"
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

// Empty if it fits.
std::string why_unfit(const ModelSurvey& survey, const Backend& backend, const EngineOptions& options) {
  const DeviceInfo device = backend.device.info();
  const size_t weight_bytes = survey.info.weight_bytes;
  if (weight_bytes > device.free_bytes) {
    return fmt::format("its weights take {}, and {} has {} free", format_bytes(weight_bytes), device.name,
                       format_bytes(device.free_bytes));
  }
  return forecast_workspace(backend, *survey.outline, options, after_loading(device, weight_bytes)).refusal;
}

}  // namespace

std::filesystem::path pull_checked(const std::string& name) {
  return pull_model(name, [](const ModelPreview& preview) {
    const std::unique_ptr<Backend> backend = make_cpu_backend(1);
    Checkpoint checkpoint(preview);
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
    const std::string reason = why_unfit(survey_with_tokenizer(checkpoint, backend), backend, options);
    if (reason.empty()) return;
    fail("{} would not fit, so its weights were not downloaded (`lockstep pull` gets them anyway): {}", model, reason);
  });
}

}  // namespace lockstep
