#include "engine/memory/model_place.h"

#include <algorithm>

#include "base/error.h"
#include "base/progress.h"

namespace lockstep {
namespace {

static_assert(ExpertSplit{}.streamed_rows > kMostRecordedRows, "a recorded pass cannot fetch ahead");

// Of the `room` that lanes and experts share, what goes to pages and snapshots.
size_t lanes_share(const ModelInfo& model, const EngineOptions& options, const RoundLimits& limits, size_t room) {
  const size_t context_bytes = model.lane_bytes.page * limits.pages_per_lane;
  const size_t cache_bytes =
      options.prompt_cache_gib ? gibibytes(*options.prompt_cache_gib) : std::max(room / 24, 4 * model.lane_bytes.slot);
  return std::min(room, (options.context > 0 ? context_bytes : std::min(context_bytes, room / 6)) + cache_bytes);
}

std::string host_shortfall(const ModelInfo& model, const DeviceInfo& device) {
  const ExpertSizes& experts = model.experts;
  const size_t spare = spare_host_bytes(device) - std::min(spare_host_bytes(device), model.embedding_bytes);
  if (experts.host_bytes() <= spare) return {};
  std::string text = fmt::format(
      "{} holds {} of its experts, and the other {} need host memory, of which {} can be spared. It takes {} more of "
      "either",
      device.name, format_bytes(experts.bytes - experts.host_bytes()), format_bytes(experts.host_bytes()),
      format_bytes(spare), format_bytes(experts.host_bytes() - spare));
  const size_t as_nvfp4 = experts.weights / 16 * 9;
  if (as_nvfp4 <= experts.bytes - experts.host_bytes() + spare)
    text += fmt::format(", or a release in NVFP4, whose experts take {}", format_bytes(as_nvfp4));
  return text;
}

}  // namespace

bool can_split_experts(const ModelInfo& model, const DeviceInfo& device) {
  return model.experts.layers > 1 && model.experts.count > 1 && !device.shares_host_memory();
}

ModelPlace place_model(const ModelInfo& model, const EngineOptions& options, const DeviceInfo& device,
                       const std::function<MemoryForecast(const ModelInfo&, const DeviceInfo&)>& forecast) {
  const auto with_kept = [&](int kept) {
    ModelPlace place{model};
    place.info.experts.split = {kept, model.experts.count - kept, model.layers};
    place.forecast = forecast(place.info, after_loading(device, place.info));
    const size_t needed = place.info.device_bytes() + place.forecast.round_bytes;
    if (needed > device.free_bytes) {
      place.forecast.plan.reset();
      place.forecast.refusal =
          fmt::format("its weights take {} and a pass {}, and {} has {} free", format_bytes(place.info.device_bytes()),
                      format_bytes(place.forecast.round_bytes), device.name, format_bytes(device.free_bytes));
    }
    return place;
  };
  ModelPlace place = with_kept(model.experts.count);
  if (place.forecast.plan || !can_split_experts(model, device)) return place;

  place = with_kept(0);
  if (!place.forecast.plan) {
    place.forecast.refusal = "even with all its experts in host memory, " + place.forecast.refusal;
    return place;
  }
  const size_t room = place.forecast.plan->room_bytes;
  const size_t spare = room - lanes_share(model, options, place.forecast.limits, room);
  // One more for each layer is one less in the transit.
  const size_t each = ceil_div<size_t>(model.experts.bytes - model.experts.first_layer_bytes, model.experts.count);
  place = with_kept(static_cast<int>(std::min<size_t>(spare / each, model.experts.count - 1)));
  if (std::string shortfall = host_shortfall(place.info, device); !shortfall.empty()) {
    place.forecast.plan.reset();
    place.forecast.refusal = std::move(shortfall);
  }
  return place;
}

}  // namespace lockstep
