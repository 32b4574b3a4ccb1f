#include "engine/round/workspace.h"

namespace lockstep {

Workspace::Workspace(Backend& backend, Model& loaded_model, const EngineOptions& options)
    : ops(backend),
      model(loaded_model),
      on_host(ops.info().is_host),
      forecast(forecast_memory(model, options, ops.info())),
      vocabulary(ops, model.lm_head(), draft_low_ids(model, options), options.added_tokens),
      round(std::make_unique<Round>(ops, model, vocabulary, forecast.limits, options.ablate)),
      plan(plan_memory(options, model.info(), ops.info(), round->limits(),
                       round->size_bytes() + vocabulary.size_bytes())),
      store(ops, model.info().lane_bytes, plan.store) {
  round->attach(store);
}

}  // namespace lockstep
