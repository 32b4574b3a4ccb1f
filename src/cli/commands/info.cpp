// `lockstep info`: what a model takes, without loading it.
#include <algorithm>

#include "base/error.h"
#include "base/progress.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/hub/hub.h"
#include "cli/fetching.h"
#include "cli/loading.h"
#include "engine/round/workspace.h"
#include "server/json/json_writer.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

Json facts_json(const std::string& name, const ModelSurvey& survey, const ModelPlace& place, const DeviceInfo& device) {
  const auto& [model, forecast] = place;
  Json formats = Json::object();
  for (const auto& [format, size_bytes] : survey.matrix_bytes) formats.set(format, size_bytes);
  Json plan;
  if (forecast.plan) {
    plan = Json::object({{"context", forecast.plan->context},
                         {"lanes", forecast.limits.lanes},
                         {"tokens", int64_t{forecast.plan->store.pages} * kPageTokens},
                         {"snapshots", forecast.plan->snapshots()},
                         {"pass_rows", forecast.limits.rows},
                         {"pass_bytes", forecast.round_bytes},
                         {"device_weight_bytes", model.device_bytes()},
                         {"host_weight_bytes", model.pinned_bytes()}});
  }
  return Json::object({{"model", valid_utf8(name)},
                       {"architecture", model.architecture},
                       {"layers", model.layers},
                       {"mtp", model.has_mtp},
                       {"vocabulary", model.vocabulary},
                       {"positions", model.max_positions},
                       {"weight_bytes", model.weight_bytes},
                       {"format_bytes", formats},
                       {"table_bytes", model.host_table_bytes},
                       {"device", valid_utf8(device.name)},
                       {"free_bytes", device.free_bytes},
                       {"fits", forecast.plan.has_value()},
                       {"refusal", Json::text_or_null(valid_utf8(forecast.refusal))},
                       {"plan", plan}});
}

class InfoCommand : public Command {
 public:
  void declare(Options& options) override {
    flags_.declare_some(options, {"MODEL", "--backend", "--context", "--parallel", "--prompt-chunk", "--drafts",
                                  "--prompt-cache-gib", "--gpu-memory-gib", "--no-vision", "--picture-tokens",
                                  "--draft-model", "--mmproj", "--tp", "--tensor-parallel-size"});
    options.flag("--json", json_, "Print one JSON object, with sizes in bytes");
    options.example("lockstep info Qwen/Qwen3.5-0.8B --context 32768 --parallel 16");
  }

  int run() override {
    const std::unique_ptr<Backend> backend = open_own_backend(flags_);
    Checkpoint checkpoint = needs_download(flags_.model) ? Checkpoint(preview(*backend), flags_.given_files())
                                                         : Checkpoint(flags_.model, flags_.given_files());
    checkpoint.limit_picture_rows(flags_.engine.picture_rows);
    const ModelSurvey survey = survey_model(checkpoint, *backend);
    const ModelInfo& model = survey.info;
    const DeviceInfo device = backend->device.info();
    const ModelPlace place = place_model(*backend, survey, flags_.engine, device);
    if (json_) {
      fmt::print("{}\n", facts_json(checkpoint.name(), survey, place, device).text());
      return 0;
    }
    line("model", checkpoint.name());
    line("architecture", fmt::format("{}, {} layers, {}", model.architecture, model.layers,
                                     model.has_mtp ? "with an MTP head" : "no MTP head"));
    if (model.picture_rows > 0) line("pictures", fmt::format("up to {} tokens each", model.picture_rows));
    if (flags_.ranks.count > 1)
      line("ranks", fmt::format("{}; the sizes are rank 0's, which has the most", flags_.ranks.count));
    line("vocabulary", std::to_string(model.vocabulary));
    line("positions", std::to_string(model.max_positions));
    line("weights", format_bytes(model.weight_bytes));
    for (const auto& [format, size_bytes] : survey.matrix_bytes)
      line(fmt::format("  {}", format), format_bytes(size_bytes));
    if (model.host_table_bytes > 0) line("n-gram table", format_bytes(model.host_table_bytes) + ", on the host");
    print_fit(place, device);
    return 0;
  }

 private:
  [[nodiscard]] ModelPreview preview(const Backend& backend) const {
    try {
      return preview_model(flags_.model);
    } catch (const GgufChoiceNeeded& needed) {
      offer_choice(needed, flags_, backend);
    }
  }

  static void line(const std::string& name, const std::string& value) { fmt::print("{:<14}{}\n", name, value); }

  void print_fit(const ModelPlace& place, const DeviceInfo& device) const {
    const EngineOptions& options = flags_.engine;
    const auto& [model, forecast] = place;
    if (const ExpertSizes& experts = model.experts; experts.split) {
      line("experts", fmt::format("{} on the GPU, for {} of each layer's {}", format_bytes(experts.device_bytes()),
                                  experts.split.kept, experts.count));
      line("host memory", fmt::format("{} for the other experts and the embedding, of {} that can be spared",
                                      format_bytes(model.pinned_bytes()), format_bytes(spare_host_bytes(device))));
    }
    const LayerBytes& bytes = model.lane_bytes;
    const size_t pass_bytes = forecast.round_bytes + 2 * bytes.log_row * forecast.limits.draft_rows;
    const size_t lanes_bytes = bytes.slot * options.parallel;
    const size_t context_bytes = bytes.page * forecast.limits.pages_per_lane;
    line("passes", fmt::format("{} for up to {} rows", format_bytes(pass_bytes), forecast.limits.rows));
    line("lanes", fmt::format("{}: {} of {}", format_bytes(lanes_bytes), options.parallel, format_bytes(bytes.slot)));
    line("pages", fmt::format("{} for each stream of {} tokens", format_bytes(context_bytes),
                              options.context > 0 ? options.context : model.max_positions));
    line("device", fmt::format("{}, with {} free{}", device.name, format_bytes(device.free_bytes),
                               device.is_integrated ? ", shared with the host" : ""));
    if (!model.experts.split && model.weight_bytes + pass_bytes > device.free_bytes) {
      return line("fits", fmt::format("no: the weights, the passes, the lanes and one stream take {}",
                                      format_bytes(model.weight_bytes + pass_bytes + lanes_bytes + context_bytes)));
    }
    if (!forecast.plan) return line("fits", "no: " + forecast.refusal);
    const MemoryPlan& plan = *forecast.plan;
    line("fits", fmt::format("yes: up to {} tokens a stream, {} in all, and {} snapshots", plan.context,
                             int64_t{plan.store.pages} * kPageTokens, plan.snapshots()));
    if (device.shares_host_memory() && plan.table_bytes < model.host_table_bytes) {
      line("", fmt::format("only {} of the table stays in memory", format_bytes(plan.table_bytes)));
    }
  }

  ServeFlags flags_;
  bool json_ = false;
};

const CommandEntry kInfoEntry("info", "Check a model, and say what it takes, without loading it",
                              make_command<InfoCommand>);

}  // namespace
}  // namespace lockstep
