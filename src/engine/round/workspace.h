#pragma once

#include <memory>

#include "engine/memory/memory_plan.h"
#include "engine/round/round.h"

namespace lockstep {

// Everything that rounds need on the device, planned and allocated. The engine schedules requests onto it; benchmarks
// and checks drive its round themselves.
struct Workspace {
  // Throws an Error that says what does not fit.
  Workspace(Backend& backend, Model& loaded_model, const EngineOptions& options);

  Backend& ops;
  Model& model;
  const bool on_host;
  const MemoryForecast forecast;  // sets the round's size; `plan` divides what is really left
  DraftVocabulary vocabulary;
  const std::unique_ptr<Round> round;
  const MemoryPlan plan;
  LaneStore store;
};

}  // namespace lockstep
