#include "models/adapter.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/fingerprint.h"
#include "checkpoint/config.h"
#include "checkpoint/formats/safetensors.h"
#include "checkpoint/integrity/file_hash.h"

namespace lockstep {
namespace {

void expect_plain_lora(const Config& config) {
  if (config.text("peft_type", "LORA") != "LORA") config.refuse("peft_type", "LORA");
  for (const char* key : {"use_dora", "use_qalora", "lora_bias", "fan_in_fan_out"}) {
    if (config.flag(key, false)) config.refuse(key, "false");
  }
  for (const char* key : {"alora_invocation_tokens", "layer_replication", "target_parameters", "arrow_config"}) {
    if (config.has(key) && !config.json()[key].empty()) config.refuse(key, "nothing");
  }
}

// The first of `alpha_pattern` that ends the module's name. PEFT takes a regular expression there, and we only a name.
double alpha_of(const Config& config, const std::string& module) {
  if (!config.has("alpha_pattern")) return config.number("lora_alpha", 8);
  const Config pattern = config.section("alpha_pattern");
  std::optional<double> alpha;
  for (const auto& entry : pattern.json().items()) {
    if (entry.key().find_first_of("\\^$*+?()[]{}|") != std::string::npos)
      pattern.refuse(entry.key(), "a module's name for its key");
    if (!("." + module).ends_with("." + entry.key())) continue;
    if (alpha && alpha != pattern.number(entry.key())) pattern.refuse(entry.key(), "one value for " + module);
    alpha = pattern.number(entry.key());
  }
  return alpha.value_or(config.number("lora_alpha", 8));
}

void add_change(Adapter& adapter, Adapter::Change change, TensorStore& tensors, const std::string& module,
                const AdapterSite& site, const Config& config) {
  const std::string down_name = module + ".lora_A.weight";
  const Shape& shape = tensors.take(down_name).shape;
  const int64_t rank = shape.size() == 2 ? shape[0] : 0;
  if (rank < 1 || rank > kMostRank)
    fail("tensor {}: expected a rank from 1 to {}, found the shape {}", down_name, kMostRank, format_shape(shape));
  const int outputs = site.outputs[change.part];
  const std::vector<float> down = tensors.take_floats(down_name, {rank, site.inputs});
  const std::vector<float> up = tensors.take_floats(module + ".lora_B.weight", {outputs, rank});
  const auto is_finite = [](float value) { return std::isfinite(value); };
  if (!std::ranges::all_of(down, is_finite) || !std::ranges::all_of(up, is_finite))
    fail("tensor {}: expected finite numbers in it and its lora_B", down_name);

  const auto divisor = static_cast<double>(rank);
  change.scale =
      static_cast<float>(alpha_of(config, module) / (config.flag("use_rslora", false) ? std::sqrt(divisor) : divisor));
  change.rank = round_up(static_cast<int>(rank), kRankStep);
  change.offset = adapter.values.size();
  adapter.values.resize(change.offset + static_cast<size_t>(change.rank) * (site.inputs + outputs));
  Bf16* to = &adapter.values[change.offset];
  for (size_t at = 0; at < down.size(); ++at)
    to[at - at % site.inputs + site.input_order.stored(static_cast<int>(at % site.inputs))] = to_bf16(down[at]);
  to += ptrdiff_t{change.rank} * site.inputs;
  for (size_t at = 0; at < up.size(); ++at) to[at / rank * change.rank + at % rank] = to_bf16(up[at]);
  adapter.changes.push_back(change);
  adapter.digest += fmt::format("{} {} {};", site.modules[change.part], change.rank, change.scale);
}

}  // namespace

AdapterPtr read_adapter(const std::filesystem::path& folder, const std::vector<AdapterSite>& sites) {
  const Config config(read_text(folder / "adapter_config.json"), "adapter_config.json");
  expect_plain_lora(config);
  TensorStore tensors = open_safetensors_file(folder / "adapter_model.safetensors");
  Adapter adapter;
  for (size_t site = 0; site < sites.size(); ++site) {
    for (int part = 0; part < std::ssize(sites[site].modules); ++part) {
      for (const char* trunk : {"base_model.model.model.", "base_model.model.model.language_model."}) {
        const std::string module = trunk + sites[site].modules[part];
        if (!tensors.has(module + ".lora_A.weight")) continue;
        add_change(adapter, {site, part}, tensors, module, sites[site], config);
        break;
      }
    }
  }
  if (const std::vector<std::string_view> unused = tensors.unused(); !unused.empty()) {
    fail("tensor {}: an adapter may change only the projections of attention, DeltaNet, MLPs and shared experts",
         std::ranges::min(unused));
  }
  if (adapter.changes.empty()) fail("{} holds no lora_A and lora_B", (folder / "adapter_model.safetensors").string());
  for (MappedFiles::File* file : files_behind(tensors.memory())) expect_unchanged(*file);
  adapter.digest = sha256_hex(adapter.digest + sha256_hex({reinterpret_cast<const char*>(adapter.values.data()),
                                                           adapter.values.size() * sizeof(Bf16)}));
  return std::make_shared<Adapter>(std::move(adapter));
}

bool upload_adapter(Device& device, const std::vector<AdapterSite>& sites, const Adapter& adapter, AdapterRoom room) {
  std::vector<LowRank> changes(sites.size() * kMostAdaptedParts);
  std::vector<Bf16> values = adapter.values;
  bool reaches_further = false;
  for (const Adapter::Change& change : adapter.changes) {
    const AdapterSite& site = sites[change.site];
    const ptrdiff_t rank = change.rank;
    const size_t up = change.offset + rank * site.inputs;
    Bf16* own = &values[up];
    for (const RowRun& run : site.runs[change.part])
      own = std::copy_n(&adapter.values[up] + run.first * rank, run.count * rank, own);
    changes[change.site * kMostAdaptedParts + change.part] = {room.values + change.offset, room.values + up,
                                                              change.rank, change.scale};
    reaches_further = reaches_further || site.adaptation->changes == nullptr;
    site.adaptation->changes = room.table + change.site * kMostAdaptedParts;
    site.adaptation->stride = static_cast<int>(changes.size());
  }
  device.upload(room.values, values.data(), values.size() * sizeof(Bf16));
  device.upload(room.table + room.index * changes.size(), changes.data(), changes.size() * sizeof(LowRank));
  device.wait();
  return reaches_further;
}

}  // namespace lockstep
