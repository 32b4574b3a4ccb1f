#include "engine/workspace.h"

#include <algorithm>

namespace lockstep {
namespace {

// Only the model and the backend know what a row costs, so the pass doubles for as long as it stays within a quarter
// of the free memory. A size that the user gave is taken as it is.
std::unique_ptr<Round> largest_round(Backend& ops, Model& model, DraftVocabulary& vocabulary,
                                     const EngineOptions& options) {
  const DeviceInfo device = ops.info();
  const RoundLimits wanted = round_limits(options, model.info(), device);
  RoundLimits limits = wanted;
  if (options.prompt_chunk == 0) {
    limits.rows = std::min(wanted.rows, std::max(kLeastPassRows, wanted.lanes + wanted.draft_rows + 1));
  }
  for (;; limits.rows = std::min(2 * limits.rows, wanted.rows)) {
    auto round = std::make_unique<Round>(ops, model, vocabulary, limits, options.ablate);
    if (limits.rows == wanted.rows || 2 * round->size_bytes() > device.free_bytes / 4) return round;
  }
}

int draft_low_ids(const Model& model, const EngineOptions& options) {
  return model.info().has_head && window_drafts(options) > 0 ? options.draft_low_ids : model.lm_head().rows();
}

}  // namespace

Workspace::Workspace(Backend& backend, Model& loaded_model, const EngineOptions& options)
    : ops(backend),
      model(loaded_model),
      on_host(ops.info().is_host),
      vocabulary(ops, model.lm_head(), draft_low_ids(model, options), options.added_tokens),
      round(largest_round(ops, model, vocabulary, options)),
      plan(plan_memory(options, model.info(), ops.info(), round->limits(),
                       round->size_bytes() + vocabulary.size_bytes())),
      store(ops, model.info().lane_bytes, plan.store) {
  round->attach(store);
}

}  // namespace lockstep
