#include "engine/memory/memory_plan.h"

#include <algorithm>

#include "base/error.h"

namespace lockstep {
namespace {

constexpr size_t kMebibyte = size_t{1} << 20;
constexpr size_t kGibibyte = size_t{1} << 30;
constexpr int kAutoWindowDrafts = 15;
constexpr int kAutoDraftsPerLane = 4;
constexpr size_t kMostSnapshots = 1024;
constexpr size_t kMostPages = size_t{1} << 20;

std::string bytes_text(size_t bytes) {
  if (bytes >= kGibibyte) return fmt::format("{:.1f} GiB", static_cast<double>(bytes) / kGibibyte);
  return fmt::format("{:.1f} MiB", static_cast<double>(bytes) / kMebibyte);
}

size_t share_of(size_t bytes, double share) { return static_cast<size_t>(share * static_cast<double>(bytes)); }

// What the plan leaves alone: on a GPU, room for the driver and the recorded passes; on the host, for other programs.
size_t headroom_bytes(const DeviceInfo& device, const ModelInfo& model, const RoundLimits& limits) {
  const DeviceTraits& traits = device.traits;
  const size_t recordings = recorded_shapes(limits.rows, limits.lanes).size() * model.layers * traits.recording_bytes;
  // Cached experts add launches to each layer.
  return traits.headroom_bytes + share_of(device.free_bytes, traits.headroom_share) +
         (model.experts.split ? recordings / 2 * 3 : recordings);
}

// A GPU's pool is all taken at once, and a machine whose one memory runs out stops answering. So the server's own heap
// and other programs keep an eighth, of which the table's share, which the kernel can take back, may be a part.
size_t host_reserve_bytes(const DeviceInfo& device, const ModelInfo& model) {
  if (!device.is_integrated) return 0;
  const size_t eighth = device.total_bytes / 8;
  return std::max(std::min(4 * kGibibyte, eighth), eighth - std::min(eighth, model.host_table_bytes));
}

// The table is only slower for being partly on the disk, so it gives way to one context and a small prompt cache.
size_t table_share(const EngineOptions& options, const ModelInfo& model, const DeviceInfo& device, size_t spare) {
  if (!device.shares_host_memory()) return 0;
  const size_t cache =
      options.prompt_cache_gib ? gibibytes(*options.prompt_cache_gib) : model.lane_bytes.slot * options.parallel;
  return std::min(model.host_table_bytes, spare - std::min(spare, cache));
}

size_t cache_cap(const EngineOptions& options, const ModelInfo& model, const DeviceInfo& device, size_t room) {
  if (options.prompt_cache_gib) return std::min(room, gibibytes(*options.prompt_cache_gib));
  if (model.experts.split) return room;  // which is small, and must hold a whole context
  return std::min(share_of(room, device.traits.cache_share), device.traits.most_cache_bytes);
}

// Where the device's memory is the host's, prefixes only pass through it on their way to a folder and back.
size_t host_cache_cap(const EngineOptions& options, const ModelInfo& model, const DeviceInfo& device) {
  const size_t least = options.prompt_cache_dir.empty() ? 0 : 2 * model.lane_bytes.slot + 64 * model.lane_bytes.page;
  const size_t spare = device.shares_host_memory() ? 0 : spare_host_bytes(device);
  if (!options.prompt_cache_host_gib)
    return std::max(least, std::min((spare - std::min(spare / 2, model.host_table_bytes)) / 4, 16 * kGibibyte));
  const size_t most = device.shares_host_memory() ? device.free_bytes / 4 : spare;
  return std::max(least, std::min(gibibytes(*options.prompt_cache_host_gib), most));
}

// Snapshots have memory of their own; cached pages stay in the pool, where lanes can take them back. `spare` is the
// room that one whole context leaves.
int count_snapshots(const LayerBytes& bytes, size_t cap, size_t room, size_t spare, bool keeps_context) {
  if (bytes.slot == 0 || cap < bytes.slot + bytes.page) return 0;
  const size_t most = std::min(room / 2, keeps_context ? spare : std::max(spare, room / 4));
  const size_t wanted = std::clamp<size_t>(cap / 4 * 3 / bytes.slot, 1, kMostSnapshots);
  return static_cast<int>(std::min(wanted, most / bytes.slot));
}

std::vector<std::string> describe_plan(const MemoryPlan& plan, const ModelInfo& model, const DeviceInfo& device,
                                       const RoundLimits& limits, size_t round_bytes) {
  const LayerBytes& bytes = model.lane_bytes;
  const StoreSizes& store = plan.store;
  const size_t log = bytes.log_row * store.log_rows;
  const size_t reserve = host_reserve_bytes(device, model);
  const size_t used = bytes.slot * store.slots + bytes.page * store.pages + log + plan.table_bytes + reserve;
  const auto line = [](const char* name, size_t size, const std::string& note) {
    return fmt::format("{:<10}{:>10}  {}", name, bytes_text(size), note);
  };
  const ExpertSizes& experts = model.experts;
  std::string weights = "on " + device.name;
  if (model.host_table_bytes > 0) weights += ", and a table of " + bytes_text(model.host_table_bytes) + " on the host";
  const std::string cache = plan.cache_cap_bytes == 0
                                ? "the prompt cache is off"
                                : fmt::format("{}; with its pages, the prompt cache keeps up to {}", plan.snapshots(),
                                              bytes_text(plan.cache_cap_bytes));
  std::vector<std::string> lines = {
      line("weights", model.device_bytes() - (experts.split ? experts.device_bytes() : 0), weights),
      line("passes", round_bytes + log, fmt::format("up to {} rows", limits.rows)),
      line("lanes", bytes.slot * store.lanes, fmt::format("{} of {}", store.lanes, bytes_text(bytes.slot))),
      line("pages", bytes.page * store.pages,
           fmt::format("{} tokens in all, and up to {} a stream", int64_t{store.pages} * kPageTokens, plan.context)),
      line("snapshots", bytes.slot * plan.snapshots(), cache)};
  if (experts.split) {
    lines.insert(lines.begin() + 1,
                 line("experts", experts.device_bytes(),
                      fmt::format("{} of each layer's {}; the others and the embedding take {} of host memory",
                                  experts.split.kept, experts.count, bytes_text(model.pinned_bytes()))));
  }
  if (plan.host_cache_bytes > 0)
    lines.push_back(line("prefixes", plan.host_cache_bytes, "of host memory at most, for those that the cache evicts"));
  if (model.host_table_bytes > 0 && device.shares_host_memory()) {
    const bool whole = plan.table_bytes == model.host_table_bytes;
    lines.push_back(line("table", plan.table_bytes, whole ? "all of it" : "the rest is read from the disk as needed"));
  }
  if (reserve > 0) lines.push_back(line("reserve", reserve, "for the host, which shares this memory"));
  lines.push_back(
      line("left", device.free_bytes - std::min(used, device.free_bytes), "of " + bytes_text(device.total_bytes)));
  return lines;
}

}  // namespace

size_t spare_host_bytes(const DeviceInfo& device) {
  return device.host_free_bytes -
         std::max(device.host_free_bytes / 16, std::min(3 * kGibibyte, device.host_free_bytes / 2));
}

int window_drafts(const EngineOptions& options) { return options.drafts.value_or(kAutoWindowDrafts); }

int draft_low_ids(const Model& model, const EngineOptions& options) {
  return model.info().has_mtp && window_drafts(options) > 0 ? options.draft_low_ids : model.lm_head().outputs();
}

RoundLimits round_limits(const EngineOptions& options, const ModelInfo& model, const DeviceInfo& device) {
  if (options.parallel < 1) fail("--parallel must be at least 1, not {}", options.parallel);
  if (window_drafts(options) < 0 || window_drafts(options) > kMaxDrafts) {
    fail("--drafts must be from 0 to {}, not {}", kMaxDrafts, window_drafts(options));
  }
  if (options.context > model.max_positions) {
    fail("--context {} is more than the model's {} positions", options.context, model.max_positions);
  }
  const int lanes = options.parallel;
  const int context = options.context > 0 ? options.context : model.max_positions;
  const int drafts = options.drafts ? *options.drafts * lanes : std::max(kAutoWindowDrafts, kAutoDraftsPerLane * lanes);
  const int suited = device.traits.prompt_rows;
  const auto chunk = static_cast<int>(
      std::min<int64_t>(options.prompt_chunk > 0 ? options.prompt_chunk : suited, int64_t{context} * lanes));
  // One row more than the windows can take, so that prompts always move.
  return {lanes, std::max(chunk, lanes + drafts + 1), drafts, pages_for(context)};
}

MemoryPlan plan_memory(const EngineOptions& options, const ModelInfo& model, const DeviceInfo& device,
                       const RoundLimits& limits, size_t round_bytes) {
  const LayerBytes& bytes = model.lane_bytes;
  const size_t page_bytes = std::max<size_t>(bytes.page, 1);
  MemoryPlan plan;
  plan.store = {.lanes = limits.lanes, .log_rows = 2 * limits.draft_rows, .pages_per_lane = limits.pages_per_lane};

  const size_t left_alone = headroom_bytes(device, model, limits) + (device.is_host ? 0 : options.spare_bytes) +
                            host_reserve_bytes(device, model);
  const size_t usable = device.free_bytes - std::min(device.free_bytes, left_alone);
  const size_t fixed = bytes.slot * limits.lanes + bytes.log_row * plan.store.log_rows + page_bytes;
  if (usable < fixed + page_bytes) {
    fail("--parallel {} needs {} for its lanes, but the weights leave {} on {}", limits.lanes,
         bytes_text(fixed + page_bytes), bytes_text(usable), device.name);
  }
  size_t room = usable - fixed;
  const size_t context_bytes = page_bytes * (options.pages > 0 ? options.pages : limits.pages_per_lane);
  const bool context_is_fixed = options.context > 0 || options.pages > 0;
  if (context_is_fixed && context_bytes > room) {
    fail("--context {} needs {} of pages, but the weights and {} lanes leave {} on {}: enough for {} tokens",
         options.context, bytes_text(context_bytes), limits.lanes, bytes_text(room), device.name,
         room / page_bytes * kPageTokens);
  }

  plan.table_bytes = table_share(options, model, device, room - std::min(room, context_bytes));
  room -= plan.table_bytes;
  plan.room_bytes = room;
  plan.cache_cap_bytes = cache_cap(options, model, device, room);
  const size_t spare = room - std::min(room, context_bytes);
  const int snapshots =
      count_snapshots(bytes, plan.cache_cap_bytes, room, spare, context_is_fixed || plan.table_bytes > 0);
  if (bytes.slot > 0 && snapshots == 0) plan.cache_cap_bytes = 0;
  plan.store.slots = limits.lanes + snapshots;
  if (plan.cache_cap_bytes > 0) plan.host_cache_bytes = host_cache_cap(options, model, device);

  const size_t useful = static_cast<size_t>(limits.lanes) * limits.pages_per_lane + plan.cache_cap_bytes / page_bytes;
  const size_t fitting = std::min({useful, (room - bytes.slot * snapshots) / page_bytes, kMostPages});
  plan.store.pages = options.pages > 0 ? options.pages : static_cast<int>(fitting);
  const int held = std::min(plan.store.pages, limits.pages_per_lane) * kPageTokens;
  if (options.context > held) fail("--context {} is more than the pool's {} tokens", options.context, held);
  plan.context = options.context > 0 ? options.context : std::min(model.max_positions, held);
  plan.lines = describe_plan(plan, model, device, limits, round_bytes);
  return plan;
}

DeviceInfo after_loading(DeviceInfo device, const ModelInfo& model) {
  size_t overhead = device.traits.loading_bytes + share_of(model.weight_bytes, device.traits.loading_share);
  // The GPU's page tables for pinned memory, and the rounding of each layer's cache.
  if (model.experts.split) overhead += model.pinned_bytes() / 512 + kMebibyte * model.experts.layers;
  device.free_bytes -= std::min(device.free_bytes, model.device_bytes() + overhead);
  device.host_free_bytes -= std::min(device.host_free_bytes, model.pinned_bytes());
  return device;
}

MemoryForecast forecast_memory(const ModelInfo& model, const EngineOptions& options, const DeviceInfo& device,
                               const std::function<size_t(const RoundLimits&)>& round_bytes) {
  RoundLimits limits = round_limits(options, model, device);
  const int least_rows =
      options.prompt_chunk > 0 ? limits.rows : std::max(kLeastPassRows, limits.lanes + limits.draft_rows + 1);
  const size_t shared = device.free_bytes + (model.experts.split ? model.experts.device_bytes() : 0);
  for (;; limits.rows = std::max(limits.rows / 2, least_rows)) {
    MemoryForecast forecast{limits, round_bytes(limits)};
    DeviceInfo after = device;
    after.free_bytes -= std::min(device.free_bytes, forecast.round_bytes);
    try {
      forecast.plan = plan_memory(options, model, after, limits, forecast.round_bytes);
    } catch (const Error& refusal) {
      forecast.refusal = refusal.what();
    }
    if (limits.rows <= least_rows || (forecast.plan && forecast.round_bytes <= shared / 4)) return forecast;
  }
}

}  // namespace lockstep
