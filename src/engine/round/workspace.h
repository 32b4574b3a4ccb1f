#pragma once

#include <memory>

#include "engine/memory/model_place.h"
#include "engine/round/expert_link.h"
#include "engine/round/round.h"

namespace lockstep {

// Everything that rounds need on the device, planned and allocated. The engine schedules requests onto it; benchmarks
// and checks drive its round themselves.
struct Workspace {
  // Throws an Error that says what does not fit.
  Workspace(const Backend& given, Model& loaded_model, const EngineOptions& options);

  const Backend backend;
  Device& device;
  Model& model;
  const DeviceTraits traits;
  ExpertLink link;
  const MatrixPtr screen;  // of lm_head; null if the backend has none, or memory is short
  DraftVocabulary vocabulary;
  const std::unique_ptr<Round> round;
  const MemoryPlan plan;
  LaneStore store;

 private:
  Workspace(const Backend& given, Model& loaded_model, const EngineOptions& options, const RoundLimits& limits);
};

// What a Workspace would come to, by dry runs of its round. `model` may be an outline, and loses its activations.
// `device` is as the weights leave it, and `info` is the model's, with its experts split as they will be.
MemoryForecast forecast_workspace(const Backend& backend, Model& model, const ModelInfo& info,
                                  const EngineOptions& options, const DeviceInfo& device);

// How a surveyed model would lie on `device`, which is as it is before the load.
ModelPlace place_model(const Backend& backend, const ModelSurvey& survey, const EngineOptions& options,
                       const DeviceInfo& device);

// Loads a model for an engine with these options, with its experts split if they do not fit. Throws an Error, before
// any weight is loaded, if it cannot fit.
std::unique_ptr<Model> load_for_engine(Checkpoint& checkpoint, const Backend& backend, const EngineOptions& options);

}  // namespace lockstep
