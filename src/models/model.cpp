#include "models/model.h"

#include <array>
#include <string_view>

#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "models/architectures.h"

namespace lockstep {
namespace {

struct Architecture {
  std::string_view model_type;
  std::unique_ptr<Model> (*make)(WeightLoader&);
};

constexpr std::array<Architecture, 5> kArchitectures = {{{"qwen4_exp", make_flash_next},
                                                         {"qwen3_5", make_qwen3_5},
                                                         {"qwen3_5_moe", make_qwen3_5},
                                                         {"qwen3", make_qwen3},
                                                         {"llama", make_llama}}};

const Architecture& find_architecture(const Config& config) {
  const std::string type = config.text("model_type");
  std::string known;
  for (const Architecture& architecture : kArchitectures) {
    // A text model saved alone adds the suffix.
    if (type == architecture.model_type || type == fmt::format("{}_text", architecture.model_type)) return architecture;
    known += fmt::format("{}{}", known.empty() ? "" : ", ", architecture.model_type);
  }
  config.refuse("model_type", fmt::format("a known architecture ({})", known));
}

}  // namespace

ModelSurvey survey_model(Checkpoint& checkpoint, Backend& ops) {
  const Architecture& architecture = find_architecture(checkpoint.config());
  refuse_unserved_formats(checkpoint.config());
  WeightLoader loader(checkpoint, ops, nullptr);
  std::shared_ptr<Model> outline = architecture.make(loader);
  ModelSurvey survey = loader.survey();
  survey.outline = std::move(outline);
  return survey;
}

std::unique_ptr<Model> load_model(Checkpoint& checkpoint, Backend& ops) {
  const size_t weight_bytes = survey_model(checkpoint, ops).info.weight_bytes;
  const DeviceInfo device = ops.info();
  if (weight_bytes > device.free_bytes) {
    fail("{} does not fit in memory: its weights take {}, and {} has {} free", checkpoint.name(),
         format_bytes(weight_bytes), device.name, format_bytes(device.free_bytes));
  }
  ProgressBar progress("Loading weights", weight_bytes);
  WeightLoader loader(checkpoint, ops, &progress);
  std::unique_ptr<Model> model;
  ops.load_together([&] { model = find_architecture(checkpoint.config()).make(loader); });
  ops.wait();
  return model;
}

}  // namespace lockstep
