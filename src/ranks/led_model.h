#pragma once

#include "models/model.h"
#include "ranks/caller.h"

namespace lockstep {

// Loads each rank's share, and gives a model whose every pass the followers run too. `device` is the least of all
// ranks.
std::unique_ptr<Model> load_led_model(Caller& caller, Checkpoint& checkpoint, const ExpertPlacer& place,
                                      const DeviceInfo& device);

}  // namespace lockstep
