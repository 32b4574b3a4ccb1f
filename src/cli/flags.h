// The flags that several subcommands share.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/command.h"
#include "engine/engine.h"

namespace lockstep {

struct BackendFlags {
  std::string backend = "auto";
  int threads = 0;

  void declare(Options& options);
};

// MODEL and every flag of `serve`. Commands that open no socket take them all too, so that one line suits each.
struct ServeFlags {
  std::string model;
  BackendFlags device;
  EngineOptions engine;  // `declare` starts its ablations from the TF_FLASHNEXT_* variables

  std::string host = "127.0.0.1";
  int port = 8080;
  std::string name;     // in /v1/models; empty for MODEL's own
  std::string api_key;  // `declare` starts it from LOCKSTEP_API_KEY
  std::string kv_cache = "bf16";

  // For requests that do not say. They override generation_config.json.
  std::optional<int> max_tokens;
  std::optional<double> temperature;
  std::optional<double> top_p;
  std::optional<int> top_k;
  std::optional<double> min_p;
  std::optional<bool> thinking;

  void declare(Options& options);
  // For a command that has a use for only a few.
  void declare_some(Options& options, const std::vector<std::string>& names);
};

}  // namespace lockstep
