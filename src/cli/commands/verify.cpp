#include <algorithm>

#include "base/log.h"
#include "checkpoint/checkpoint.h"
#include "cli/loading.h"
#include "diagnostics/verify/equalities.h"
#include "engine/round/workspace.h"

namespace lockstep {
namespace {

constexpr int kLongVerifyTokens = 65536;

class VerifyCommand : public Command {
 public:
  void declare(Options& options) override {
    flags_.declare(options);
    options.flag("--long", long_, fmt::format("Add a prompt of {} tokens", kLongVerifyTokens));
    options.example("lockstep verify Qwen/Qwen3.5-0.8B");
  }

  int run() override {
    LoadedModel loaded(flags_);
    const DeviceInfo device = loaded.backend->device.info();
    log_info("checking {} on {} ({})", loaded.checkpoint->name(), device.name, device.backend);
    const VerifyOptions options{.long_prompt = long_ ? kLongVerifyTokens : 0,
                                .note = log_line,
                                .show =
                                    [](const EqualityRow& row) {
                                      fmt::print("{:<25}{:<12}{}\n", row.name, verdict_word(row.verdict), row.detail);
                                    },
                                .reload = [&](const ExpertPlacer& place) -> Model& {
                                  loaded.model.reset();
                                  loaded.model = load_model(*loaded.checkpoint, *loaded.backend, place);
                                  return *loaded.model;
                                },
                                .reload_alone = [&]() -> std::pair<Backend&, Model&> {
                                  loaded.model.reset();
                                  loaded.backend->device.forget(0);
                                  loaded.own_backend->place = {};
                                  loaded.model =
                                      load_for_engine(*loaded.checkpoint, *loaded.own_backend, flags_.engine);
                                  return {*loaded.own_backend, *loaded.model};
                                }};
    const auto rows = verify_equalities(*loaded.backend, *loaded.model, flags_.engine, options);
    return std::ranges::count(rows, Verdict::kDiffers, &EqualityRow::verdict) == 0 ? 0 : 1;
  }

 private:
  ServeFlags flags_;
  bool long_ = false;
};

const CommandEntry kVerifyEntry("verify", "Check the equalities on a model, on this machine",
                                make_command<VerifyCommand>);

}  // namespace
}  // namespace lockstep
