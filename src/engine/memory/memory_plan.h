// The arithmetic that divides a device's memory.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "engine/memory/lane_store.h"
#include "engine/round/round.h"

namespace lockstep {

struct MemoryPlan {
  int context = 0;
  StoreSizes store;       // its slots are the lanes', then the snapshots'
  size_t room_bytes = 0;  // for pages and snapshots, of which they may not need all
  size_t cache_cap_bytes = 0;
  size_t host_cache_bytes = 0;     // the most that prefixes take in host memory
  size_t table_bytes = 0;          // where the device's memory is the host's: what is left to the n-gram table
  std::vector<std::string> lines;  // for people

  [[nodiscard]] int snapshots() const { return store.slots - store.lanes; }
};

inline size_t gibibytes(double count) { return static_cast<size_t>(count * (size_t{1} << 30)); }
// What may be pinned beside a GPU. The server's own heap and other programs keep some.
size_t spare_host_bytes(const DeviceInfo& device);

// The most drafts in a window.
int window_drafts(const EngineOptions& options);
// The ids under this are always in the draft vocabulary.
int draft_low_ids(const Model& model, const EngineOptions& options);

// The round that `options` asks for. Where memory is short, its rows may be halved down to kLeastPassRows.
RoundLimits round_limits(const EngineOptions& options, const ModelInfo& model, const DeviceInfo& device);
inline constexpr int kLeastPassRows = 512;

// Divides what `device` has free, once a round of `round_bytes` is in place. Throws an Error that says what does not
// fit.
MemoryPlan plan_memory(const EngineOptions& options, const ModelInfo& model, const DeviceInfo& device,
                       const RoundLimits& limits, size_t round_bytes);

// `device` as loading a surveyed model would leave it, or with a little less.
DeviceInfo after_loading(DeviceInfo device, const ModelInfo& model);

// What a Workspace would come to.
struct MemoryForecast {
  RoundLimits limits;
  size_t round_bytes = 0;
  std::optional<MemoryPlan> plan;
  std::string refusal;  // why there is no plan
};

// `device` is as the weights leave it. Unless the user gave their size, passes are the widest that keep to a quarter of
// the memory that is free or holds cached experts, and leave room for what else was asked.
MemoryForecast forecast_memory(const ModelInfo& model, const EngineOptions& options, const DeviceInfo& device,
                               const std::function<size_t(const RoundLimits&)>& round_bytes);

}  // namespace lockstep
