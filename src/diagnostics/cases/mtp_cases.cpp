// The MTP layer's batched passes against each lane drafting alone, through the engine's own round on a whole model.
#include "checkpoint/checkpoint.h"
#include "diagnostics/cases/cases.h"
#include "diagnostics/verify/mtp_check.h"

namespace lockstep::contract {
namespace {

void compare_mtp_records(Trial& trial, std::span<const MtpShape> shapes, bool planted) {
  Checkpoint checkpoint(trial.settings.model);
  const std::unique_ptr<Model> model = load_model(checkpoint, trial.backend);
  MtpCheck check(trial.backend, *model);
  int stopped_chains = 0;
  for (const MtpShape& shape : shapes) {
    if (shape.lanes > std::max(trial.settings.max_rows / 8, 2)) continue;
    trial.shape = shape.name();
    const MtpResult result = check.run(shape, planted);
    if (!result.difference.empty()) trial.breach(Gate::kInvariance, "{}", result.difference);
    if (result.drafts == 0 && shape.confidence == 0) fail("the head made no drafts");
    stopped_chains += result.stopped_chains;
  }
  if (!planted && stopped_chains == 0) fail("the confidence stop never ended a chain");
}

}  // namespace

void add_mtp_cases(Cases& cases) {
  cases.slow = true;
  cases.add(fmt::format("head/batched against alone, {} shapes", mtp_shapes().size()),
            [](Trial& trial) { compare_mtp_records(trial, mtp_shapes(), false); });
  cases.add_control("head/a chain that starts from another lane's row", Gate::kInvariance,
                    [](Trial& trial) { compare_mtp_records(trial, std::vector{mtp_shapes().front()}, true); });
}

}  // namespace lockstep::contract
