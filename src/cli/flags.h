// The flags that several subcommands share.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/model_files.h"
#include "cli/command.h"
#include "engine/engine.h"
#include "server/service.h"

namespace lockstep {

// Empty if it is not set. Only for use before any thread starts.
std::string environment_text(const char* name);

struct BackendFlags {
  std::string backend = "auto";
  int threads = 0;
  std::optional<double> gpu_memory_gib;

  void declare(Options& options);
};

struct RankFlags {
  int count = 1;
  std::optional<int> rank;  // without it, all ranks are started here
  std::string master;
  int master_port = 29500;
  bool may_run_alone = false;  // with a rank and no master, to time that one

  void declare(Options& options);
  void expect_master() const;
};

// MODEL and every flag of `serve`. Commands that open no socket take them all too, so that one line suits each.
struct ServeFlags {
  std::string model;
  std::string draft_model;
  std::string mmproj;
  BackendFlags device;
  RankFlags ranks;
  EngineOptions engine;  // `declare` starts its ablations from the TF_FLASHNEXT_* variables

  std::string host = "127.0.0.1";
  int port = 8080;
  std::optional<std::string> chat_template;
  std::string kv_cache = "bf16";
  std::optional<std::string> api_key;  // as given: only `serve` asks for one
  ServiceOptions service;

  void declare(Options& options);
  [[nodiscard]] GivenFiles given_files() const { return {draft_model, mmproj, engine.picture_rows > 0}; }
  // For a command that has a use for only a few.
  void declare_some(Options& options, const std::vector<std::string>& names);
};

}  // namespace lockstep
