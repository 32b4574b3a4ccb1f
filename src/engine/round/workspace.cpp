#include "engine/round/workspace.h"

#include "base/error.h"
#include "checkpoint/checkpoint.h"

namespace lockstep {
namespace {

std::unique_ptr<Round> make_round(const RoundParts& parts, const EngineOptions& options) {
  return options.make_round ? options.make_round(parts) : std::make_unique<Round>(parts);
}

// It saves a few percent of a round's time, so it gets at most a sixteenth of the room. `device` is as the weights
// leave it. Cached experts make better use of the room.
MatrixPtr make_screen(const Backend& backend, const Model& model, const ModelInfo& info, const DeviceInfo& device,
                      RunKind kind) {
  if (info.experts.split) return nullptr;
  const MatrixPtr outline = backend.weights.make_screen(model.lm_head(), RunKind::kDry);
  if (!outline || outline->size_bytes() > device.free_bytes / 16) return nullptr;
  return backend.weights.make_screen(model.lm_head(), kind);
}

size_t bytes_of(const MatrixPtr& matrix) { return matrix ? matrix->size_bytes() : 0; }

}  // namespace

MemoryForecast forecast_workspace(const Backend& backend, Model& model, const ModelInfo& info,
                                  const EngineOptions& options, const DeviceInfo& device) {
  DraftVocabulary vocabulary(backend, model.lm_head(), draft_low_ids(model, options), options.added_tokens,
                             RunKind::kDry);
  const MatrixPtr screen = make_screen(backend, model, info, device, RunKind::kDry);
  return forecast_memory(info, options, device, [&](const RoundLimits& limits) {
    return make_round({backend, model, vocabulary, screen.get(), limits, RunKind::kDry}, options)->size_bytes() +
           vocabulary.size_bytes() + bytes_of(screen);
  });
}

ModelPlace place_model(const Backend& backend, const ModelSurvey& survey, const EngineOptions& options,
                       const DeviceInfo& device) {
  return place_model(survey.info, options, device, [&](const ModelInfo& info, const DeviceInfo& loaded) {
    return forecast_workspace(backend, *survey.outline, info, options, loaded);
  });
}

std::unique_ptr<Model> load_for_engine(Checkpoint& checkpoint, const Backend& backend, const EngineOptions& options) {
  checkpoint.limit_picture_rows(options.picture_rows);
  return load_model(checkpoint, backend, [&](const ModelSurvey& survey, const DeviceInfo& device) {
    if (!can_split_experts(survey.info, device)) return ExpertSplit{};
    const ModelPlace place = place_model(backend, survey, options, device);
    if (!place.forecast.plan) fail("{} does not fit in memory: {}", checkpoint.name(), place.forecast.refusal);
    return place.info.experts.split;
  });
}

// The forecast sets the round's size. The plan then divides what is really left.
Workspace::Workspace(const Backend& given, Model& loaded_model, const EngineOptions& options)
    : Workspace(given, loaded_model, options,
                forecast_workspace(given, loaded_model, loaded_model.info(), options, given.device.info()).limits) {}

Workspace::Workspace(const Backend& given, Model& loaded_model, const EngineOptions& options, const RoundLimits& limits)
    : backend(given),
      device(backend.device),
      model(loaded_model),
      traits(backend.device.info().traits),
      link(model.info()),
      screen(make_screen(backend, model, model.info(), backend.device.info(), RunKind::kReal)),
      vocabulary(backend, model.lm_head(), draft_low_ids(model, options), options.added_tokens),
      round(make_round({backend, model, vocabulary, screen.get(), limits}, options)),
      plan(plan_memory(options, model.info(), backend.device.info(), round->limits(),
                       round->size_bytes() + vocabulary.size_bytes() + bytes_of(screen))),
      store(backend.device, model.info().lane_bytes, plan.store) {
  round->attach(store);
}

}  // namespace lockstep
