#include "cli/loading.h"

#include "backends/cpu/cpu.h"
#include "backends/cuda/cuda.h"
#include "checkpoint/checkpoint.h"

namespace lockstep {

std::unique_ptr<Backend> open_backend(const BackendFlags& flags) {
  const bool use_cuda = flags.backend == "cuda" || (flags.backend == "auto" && cuda_unavailable_reason().empty());
  return use_cuda ? make_cuda_backend() : make_cpu_backend(flags.threads);
}

LoadedModel::LoadedModel(const ServeFlags& flags) : backend(open_backend(flags.device)) {
  // After the backend: a missing GPU should not be found out at the end of a long download.
  checkpoint = std::make_unique<Checkpoint>(flags.model);
  model = load_model(*checkpoint, *backend);
}

LoadedModel::~LoadedModel() = default;

}  // namespace lockstep
