#pragma once

#include <algorithm>
#include <atomic>
#include <climits>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/settings/generation_defaults.h"
#include "engine/engine.h"
#include "server/api/responses/item_store.h"
#include "server/http/access.h"
#include "server/http/bell.h"
#include "server/http/memory_budget.h"
#include "server/metrics.h"
#include "server/request_log.h"
#include "server/sights/sight_store.h"
#include "server/training/edition.h"
#include "server/training/gate.h"
#include "text/chat/chat_format.h"
#include "text/grammar/grammar.h"
#include "text/tokenizer/tokenizer.h"

namespace lockstep {

class Checkpoint;
class WeightKeeper;

// What the operator chose. Sampling settings override generation_config.json, and a request overrides them.
struct ServiceOptions {
  std::string name;  // in /v1/models; empty for the checkpoint's own
  AccessRules access;
  std::vector<std::string> media_hosts;  // from which images and videos may be fetched
  RequestLog log = RequestLog::kNothing;
  std::optional<int> max_queue;           // replies that may wait for a lane
  std::optional<int> request_memory_mib;  // that the open requests may hold together
  std::optional<int> max_tokens;
  std::optional<double> temperature;
  std::optional<double> top_p;
  std::optional<int> top_k;
  std::optional<double> min_p;
  std::optional<double> repetition_penalty;
  std::optional<double> frequency_penalty;
  std::optional<double> presence_penalty;
  std::optional<bool> thinking;
  std::string reasoning_effort;
  std::optional<int> max_tokens_cap;  // which no request overrides
  std::optional<LogprobsMode> logprobs_mode;
  std::string routed_experts;  // the form in which every reply of /inference/v1/generate has them; may be empty
  std::map<std::string, std::filesystem::path> adapters;  // by name
  std::filesystem::path update_folder;                    // resolved; empty if the server may not be changed
};

// A model that is ready for requests, and what every route needs to know of it. Any thread may use it.
struct Service {
  // The backend must outlive it, and so must the model unless the engine is unloaded first.
  Service(const Checkpoint& checkpoint, Backend& ops, Model& model, EngineOptions given,
          ServiceOptions service_options);

  // The engine's, with the replies that it has yet to be given counted as waiting.
  [[nodiscard]] EngineStats stats() const;
  [[nodiscard]] int longest_reply() const {
    return std::min(options.max_tokens_cap.value_or(INT_MAX), engine.context());
  }

  // Of whatever decides a reply's bits.
  [[nodiscard]] std::string fingerprint(const WeightsVersion& weights, const Adapter* adapter = nullptr) const;
  [[nodiscard]] std::string fingerprint() const { return fingerprint(*edition.get()->weights); }
  // Of the same for the model and all its adapters, less the flags that set defaults.
  [[nodiscard]] std::string model_fingerprint() const;
  [[nodiscard]] EngineOptions engine_options(EngineOptions given, WeightsVersionPtr weights) const;

  const GenerationDefaults recommended;
  const ServiceOptions options;  // its max_tokens may be the recommended one
  const std::string name;
  const DeviceInfo device;
  const int64_t started_at;
  const int vocabulary;
  const RoutePart routes;
  const std::vector<Token> end_tokens;
  const SamplingSettings sampling;
  const Tokenizer tokenizer;
  const std::string chat_template;
  const ChatFormat chat;
  const GrammarCompiler grammars;
  CurrentEdition edition;
  Gate gate;
  WeightKeeper* keeper = nullptr;  // set before the first request, if the server may be changed
  ItemStore items;
  Latencies latencies;
  ResponseCounts responses;
  MemoryBudget held_memory;     // bodies, prompts and answers; a request that finds no room is refused
  MemoryBudget reading_memory;  // while a body becomes a prompt; a request that finds no room waits
  std::atomic<int> open_replies = 0;
  std::atomic<int> held_back_replies = 0;
  std::atomic<uint64_t> families = 0;  // the last Request::family that was given out
  BellRinger ringer;
  Engine engine;  // after all those, which the requests that it cancels as it stops still use
  const std::unique_ptr<SightStore> sights;  // null if the model has no tower
};

int64_t unix_seconds();
std::string iso_time(int64_t unix_time);  // in UTC
uint64_t fresh_bits();
// `prefix` and 24 random hexadecimal digits.
std::string fresh_id(std::string_view prefix);

}  // namespace lockstep
