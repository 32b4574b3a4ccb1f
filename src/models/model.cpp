#include "models/model.h"

#include <array>
#include <optional>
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

constexpr std::array<Architecture, 6> kArchitectures = {{{"qwen4_exp", make_flash_next},
                                                         {"qwen3_8_flash_next", make_flash_next},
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

// The survey takes tens of milliseconds, in which a GPU's link would be idle. The vocabulary's matrices are large and
// are loaded first. Their sizes are not checked yet, so they get a share of the memory and no more.
void read_vocabulary_ahead(const TensorStore& tensors, const Backend& backend, size_t free_bytes) {
  for (const std::string& module : {trunk_prefix(tensors) + "embed_tokens", std::string("lm_head")}) {
    const Tensor* codes = tensors.find(module + ".weight");
    if (codes != nullptr && codes->bytes.size_bytes <= free_bytes / 8) backend.weights.read_ahead(codes->bytes);
  }
}

void expect_room(const Checkpoint& checkpoint, size_t weight_bytes, const DeviceInfo& device) {
  if (weight_bytes <= device.free_bytes) return;
  fail("{} does not fit in memory: its weights take {}, and {} has {} free", checkpoint.name(),
       format_bytes(weight_bytes), device.name, format_bytes(device.free_bytes));
}

}  // namespace

ModelSurvey survey_model(Checkpoint& checkpoint, const Backend& backend) {
  const Architecture& architecture = find_architecture(checkpoint.config());
  refuse_unserved_formats(checkpoint.config());
  WeightLoader loader(checkpoint, backend, nullptr);
  std::shared_ptr<Model> outline = architecture.make(loader);
  ModelSurvey survey = loader.survey();
  survey.outline = std::move(outline);
  return survey;
}

std::unique_ptr<Model> load_model(Checkpoint& checkpoint, const Backend& backend, const ExpertPlacer& place) {
  if (backend.rank_loader != nullptr) return backend.rank_loader->load(checkpoint, place);
  const DeviceInfo device = backend.device.info();
  std::optional<ProgressBar> progress;
  std::unique_ptr<Model> model;
  backend.weights.load_together([&] {
    read_vocabulary_ahead(checkpoint.tensors(), backend, device.free_bytes);
    ModelSurvey survey = survey_model(checkpoint, backend);
    ModelInfo& info = survey.info;
    if (place) info.experts.split = place(survey, device);
    expect_room(checkpoint, info.device_bytes(), device);
    const size_t shown_bytes = backend.place.rank == 0 ? info.weight_bytes : 0;
    WeightLoader loader(checkpoint, backend, &progress.emplace("Loading weights", shown_bytes));
    if (info.experts.split) loader.split_experts(info.experts.split);
    model = find_architecture(checkpoint.config()).make(loader);
  });
  backend.device.wait();
  return model;
}

}  // namespace lockstep
