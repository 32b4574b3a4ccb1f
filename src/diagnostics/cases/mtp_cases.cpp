// The head's batched passes against each lane drafting alone, through the engine's own round on a whole model.
#include <filesystem>

#include "checkpoint/checkpoint.h"
#include "diagnostics/cases/cases.h"
#include "diagnostics/verify/mtp_check.h"

namespace lockstep::contract {
namespace {

// Small widths come from the toy, where the sources are at hand.
std::string head_case_model(const Trial& trial) {
  const bool small = !trial.settings.published || trial.backend.info().is_host;
  return small && std::filesystem::exists(LOCKSTEP_TOY) ? LOCKSTEP_TOY : "synthetic:flash-next-fp4,layers=2,experts=32";
}

void compare_heads(Trial& trial, std::span<const HeadShape> shapes, bool planted) {
  Checkpoint checkpoint(head_case_model(trial));
  const std::unique_ptr<Model> model = load_model(checkpoint, trial.backend);
  HeadCheck check(trial.backend, *model);
  int stopped_chains = 0;
  for (const HeadShape& shape : shapes) {
    if (shape.lanes > std::max(trial.settings.max_rows / 8, 2)) continue;
    trial.shape = shape.name();
    const HeadResult result = check.run(shape, planted);
    if (!result.difference.empty()) trial.breach(Gate::kInvariance, "{}", result.difference);
    if (result.drafts == 0 && shape.confidence == 0) fail("the head made no drafts");
    stopped_chains += result.stopped_chains;
  }
  if (!planted && stopped_chains == 0) fail("the confidence stop never ended a chain");
}

}  // namespace

void add_head_cases(Cases& cases) {
  cases.add(fmt::format("head/batched against alone, {} shapes", head_shapes().size()),
            [](Trial& trial) { compare_heads(trial, head_shapes(), false); });
  cases.add_control("head/a chain that starts from another lane's row", Gate::kInvariance,
                    [](Trial& trial) { compare_heads(trial, std::vector{head_shapes().front()}, true); });
}

}  // namespace lockstep::contract
