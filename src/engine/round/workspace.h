#pragma once

#include <memory>

#include "engine/memory/memory_plan.h"
#include "engine/round/round.h"

namespace lockstep {

// Everything that rounds need on the device, planned and allocated. The engine schedules requests onto it; benchmarks
// and checks drive its round themselves.
struct Workspace {
  // Throws an Error that says what does not fit.
  Workspace(const Backend& backend, Model& loaded_model, const EngineOptions& options);

  Model& model;
  const DeviceTraits traits;
  const MatrixPtr screen;  // of lm_head; null if the backend has none, or memory is short
  DraftVocabulary vocabulary;
  const std::unique_ptr<Round> round;
  const MemoryPlan plan;
  LaneStore store;

 private:
  Workspace(const Backend& backend, Model& loaded_model, const EngineOptions& options, const RoundLimits& limits);
};

// What a Workspace would come to, by dry runs of its round. `model` may be an outline, and loses its activations.
// `device` is as the weights leave it.
MemoryForecast forecast_workspace(const Backend& backend, Model& model, const EngineOptions& options,
                                  const DeviceInfo& device);

}  // namespace lockstep
