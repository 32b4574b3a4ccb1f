#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "server/api/responses/item_store.h"
#include "server/http/access.h"
#include "server/http/bell.h"
#include "server/metrics.h"
#include "server/request_log.h"
#include "text/chat/chat_format.h"
#include "text/grammar/grammar.h"
#include "text/tokenizer/tokenizer.h"

namespace lockstep {

class Checkpoint;
struct GenerationDefaults;

// What the operator chose. Sampling settings override generation_config.json, and a request overrides them.
struct ServiceOptions {
  std::string name;  // in /v1/models; empty for the checkpoint's own
  AccessRules access;
  RequestLog log = RequestLog::kNothing;
  std::optional<int> max_queue;  // replies that may wait for a lane
  std::optional<int> max_tokens;
  std::optional<double> temperature;
  std::optional<double> top_p;
  std::optional<int> top_k;
  std::optional<double> min_p;
  std::optional<bool> thinking;
};

// A model that is ready for requests, and what every route needs to know of it. Any thread may use it.
struct Service {
  // The checkpoint, the backend and the model must outlive it.
  Service(const Checkpoint& checkpoint, Backend& ops, Model& model, EngineOptions engine_options,
          ServiceOptions service_options);

  const GenerationDefaults& recommended;
  const ServiceOptions options;  // its max_tokens may be the recommended one
  const std::string name;
  const std::string device;
  const std::string fingerprint;  // of whatever decides a reply's bits
  const int64_t started_at;
  const int vocabulary;
  const std::vector<Token> end_tokens;
  const SamplingSettings sampling;
  const Tokenizer tokenizer;
  const std::string chat_template;
  const ChatFormat chat;
  const GrammarCompiler grammars;
  ItemStore items;
  Latencies latencies;
  ResponseCounts responses;
  BellRinger ringer;
  Engine engine;  // last, since the requests that it cancels as it stops still use the others
};

int64_t unix_seconds();
std::string iso_time(int64_t unix_time);  // in UTC
uint64_t fresh_bits();
// `prefix` and 24 random hexadecimal digits.
std::string fresh_id(std::string_view prefix);

}  // namespace lockstep
