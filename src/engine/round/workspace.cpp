#include "engine/round/workspace.h"

namespace lockstep {
namespace {

std::unique_ptr<Round> make_round(const RoundParts& parts, const EngineOptions& options) {
  return options.make_round ? options.make_round(parts) : std::make_unique<Round>(parts);
}

// It saves a few percent of a round's time, so it gets at most a sixteenth of the room. `device` is as the weights
// leave it.
MatrixPtr make_screen(const Backend& backend, const Model& model, const DeviceInfo& device, RunKind kind) {
  const MatrixPtr outline = backend.weights.make_screen(model.lm_head(), RunKind::kDry);
  if (!outline || outline->size_bytes() > device.free_bytes / 16) return nullptr;
  return backend.weights.make_screen(model.lm_head(), kind);
}

size_t bytes_of(const MatrixPtr& matrix) { return matrix ? matrix->size_bytes() : 0; }

}  // namespace

MemoryForecast forecast_workspace(const Backend& backend, Model& model, const EngineOptions& options,
                                  const DeviceInfo& device) {
  DraftVocabulary vocabulary(backend, model.lm_head(), draft_low_ids(model, options), options.added_tokens,
                             RunKind::kDry);
  const MatrixPtr screen = make_screen(backend, model, device, RunKind::kDry);
  return forecast_memory(model.info(), options, device, [&](const RoundLimits& limits) {
    return make_round({backend, model, vocabulary, screen.get(), limits, RunKind::kDry}, options)->size_bytes() +
           vocabulary.size_bytes() + bytes_of(screen);
  });
}

// The forecast sets the round's size. The plan then divides what is really left.
Workspace::Workspace(const Backend& backend, Model& loaded_model, const EngineOptions& options)
    : Workspace(backend, loaded_model, options,
                forecast_workspace(backend, loaded_model, options, backend.device.info()).limits) {}

Workspace::Workspace(const Backend& backend, Model& loaded_model, const EngineOptions& options,
                     const RoundLimits& limits)
    : model(loaded_model),
      traits(backend.device.info().traits),
      screen(make_screen(backend, model, backend.device.info(), RunKind::kReal)),
      vocabulary(backend, model.lm_head(), draft_low_ids(model, options), options.added_tokens),
      round(make_round({backend, model, vocabulary, screen.get(), limits}, options)),
      plan(plan_memory(options, model.info(), backend.device.info(), round->limits(),
                       round->size_bytes() + vocabulary.size_bytes() + bytes_of(screen))),
      store(backend.device, model.info().lane_bytes, plan.store) {
  round->attach(store);
}

}  // namespace lockstep
