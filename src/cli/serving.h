// What `serve` and `batch` share.
#pragma once

#include "cli/flags.h"
#include "cli/loading.h"
#include "server/training/weight_keeper.h"

namespace lockstep {

// The model that the flags name, loaded and ready for requests.
struct ServedModel {
  explicit ServedModel(const ServeFlags& flags);

  LoadedModel loaded;
  Service service;
  std::optional<WeightKeeper> keeper;
};

// From this call on, SIGINT and SIGTERM ring the bell. A second one ends the program at once.
const Bell& stop_signal();

}  // namespace lockstep
