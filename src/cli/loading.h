// Opens what the flags name.
#pragma once

#include <memory>

#include "cli/flags.h"
#include "cli/ranks.h"
#include "models/model.h"
#include "ops/backend.h"

namespace lockstep {

class Checkpoint;

// Takes the CPU unasked only where there is no NVIDIA GPU. One that cannot be used is an Error, with the remedy.
std::unique_ptr<Backend> open_backend(const BackendFlags& flags);

std::unique_ptr<Checkpoint> open_checkpoint(const ServeFlags& flags);

// A model on its device, with the checkpoint that it reads from. An engine over it is
// `Engine(*loaded.backend, *loaded.model, flags.engine)`.
struct LoadedModel {
  explicit LoadedModel(const ServeFlags& flags);
  LoadedModel(const LoadedModel&) = delete;
  LoadedModel& operator=(const LoadedModel&) = delete;
  ~LoadedModel();

  std::unique_ptr<Checkpoint> checkpoint;
  LocalRanks local_ranks;
  std::unique_ptr<Backend> own_backend;  // of this rank alone
  std::unique_ptr<Backend> backend;
  std::unique_ptr<Model> model;
};

}  // namespace lockstep
