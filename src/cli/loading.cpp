#include "cli/loading.h"

#include "backends/cpu/cpu.h"
#include "backends/cuda/cuda.h"
#include "backends/cuda/driver.h"
#include "base/error.h"
#include "base/log.h"
#include "checkpoint/checkpoint.h"
#include "cli/fetching.h"
#include "engine/cache/prefix_folder.h"
#include "engine/round/workspace.h"

namespace lockstep {

std::unique_ptr<Backend> open_backend(const BackendFlags& flags) {
  if (flags.backend == "cpu") return make_cpu_backend(flags.threads);
  const std::string reason = cuda_unavailable_reason();
  if (reason.empty()) return make_cuda_backend(gibibytes(flags.gpu_memory_gib.value_or(0)));
  const NvidiaSetup setup = find_nvidia_setup();
  if (setup.has_gpu()) {
    fail("{}. To run on the CPU instead, give --backend cpu", explain_unusable_gpu(setup, this_cuda_build(), reason));
  }
  if (flags.backend == "cuda") throw Error(reason);
  if (setup.is_hidden && setup.driver_cuda > 0) log_line("Running on the CPU: CUDA_VISIBLE_DEVICES hides every GPU.");
  return make_cpu_backend(flags.threads);
}

std::unique_ptr<Checkpoint> open_checkpoint(const ServeFlags& flags) {
  auto checkpoint = std::make_unique<Checkpoint>(flags.model, flags.given_files());
  checkpoint->limit_picture_rows(flags.engine.picture_rows);
  return checkpoint;
}

LoadedModel::LoadedModel(const ServeFlags& flags) : own_backend(open_own_backend(flags)) {
  const RankFlags& ranks = flags.ranks;
  const bool leads = ranks.count > 1 && !(ranks.may_run_alone && ranks.rank && ranks.master.empty());
  if (leads && ranks.rank.value_or(0) > 0) throw UsageError("on a rank above 0, run `lockstep serve`");
  if (leads && ranks.rank) ranks.expect_master();
  if (leads && !ranks.rank && !own_backend->device.info().is_host && cuda_device_count() < ranks.count) {
    fail("--tp {} needs as many GPUs, and this machine shows {}. Across machines, give each its --rank and --master",
         ranks.count, cuda_device_count());
  }
  if (!flags.engine.prompt_cache_dir.empty()) PrefixFolder::prepare(flags.engine.prompt_cache_dir);
  // After the backend: a missing GPU should not be found out at the end of a long download.
  fetch_fitting(flags, *own_backend);
  checkpoint = open_checkpoint(flags);
  if (flags.chat_template) checkpoint->replace_template(*flags.chat_template);
  backend = leads ? local_ranks.lead(flags, *own_backend, *checkpoint) : std::make_unique<Backend>(*own_backend);
  model = load_for_engine(*checkpoint, *backend, flags.engine);
}

LoadedModel::~LoadedModel() = default;

}  // namespace lockstep
