// Whether a model fits, and how many of its experts stay on the device.
#pragma once

#include "engine/memory/memory_plan.h"

namespace lockstep {

struct ModelPlace {
  ModelInfo info;  // with its experts split, if they must be
  MemoryForecast forecast;
};

bool can_split_experts(const ModelInfo& model, const DeviceInfo& device);

// `device` is as it is before the load; `forecast` is given it as the load would leave it. A model that fits whole
// stays whole. Else passes, lanes and a modest pool of pages come first, and experts take the rest.
ModelPlace place_model(const ModelInfo& model, const EngineOptions& options, const DeviceInfo& device,
                       const std::function<MemoryForecast(const ModelInfo&, const DeviceInfo&)>& forecast);

}  // namespace lockstep
