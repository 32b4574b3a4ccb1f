#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/settings/picture_settings.h"
#include "engine/request.h"
#include "models/model.h"

namespace lockstep {

class Round;
struct RoundParts;
using RoundMaker = std::function<std::unique_ptr<Round>(const RoundParts&)>;

struct EngineOptions {
  int context = 0;  // 0: the model's, or as much as fits
  int parallel = 8;
  int prompt_chunk = 0;       // the most prompt rows in a pass; 0 suits the backend
  std::optional<int> drafts;  // the most that a window takes, whatever they cost; empty follows what is measured
  std::optional<float> confidence;
  int picture_rows = kUsualPictureRows;  // the most of one; 0 leaves the tower unloaded
  std::optional<double> prompt_cache_gib;
  std::optional<double> prompt_cache_host_gib;  // for prefixes that leave the device
  std::string prompt_cache_dir;                 // where they also last across restarts; empty for nowhere
  double prompt_cache_dir_gib = 32;
  std::string weights_identity;     // for that folder: it differs wherever the weights or the program do
  WeightsVersionPtr weights;        // which replies report
  size_t spare_bytes = 0;           // of the device, left free for adapters and their recorded passes
  bool archives_all = false;        // for checks: prefixes are copied even where reading them again would be quicker
  int pages = 0;                    // the pool's size; 0 takes what memory allows
  RoundMaker make_round;            // for tools that launch a round in another way
  std::vector<Token> added_tokens;  // always in the draft vocabulary
  int draft_low_ids = 65536;        // so are the ids under this; an eighth as many follow the tokens in use
  bool warm_up = true;              // record every small pass at the start, rather than when it first comes
};

struct EngineStats {
  int waiting = 0;
  int running = 0;
  int lanes = 0;
  int pages_used = 0;  // by lanes
  int pages_total = 0;
  size_t page_bytes = 0;  // of one
  size_t cache_bytes = 0;
  size_t host_cache_bytes = 0;
  size_t disk_cache_bytes = 0;
  uint64_t restored_tokens = 0;  // from those two
  ExpertTraffic experts;
  double link_bytes_per_second = 0;  // 0 without an expert cache
  uint64_t rounds = 0;
  uint64_t prompt_tokens = 0;
  uint64_t cached_tokens = 0;
  uint64_t generated_tokens = 0;
  uint64_t pictures = 0;  // that went through the tower
  uint64_t drafted = 0;
  uint64_t accepted = 0;
  uint64_t set_aside = 0;       // times that a request gave up its lane for want of room
  std::string unloaded_reason;  // while set, every request fails with it
  std::string fatal_error;      // once set, every request fails with it
};

// Runs rounds on a thread of its own. Every function may be called from any thread, and most do not wait for a round.
class Engine {
 public:
  // Plans memory and allocates it, or throws an Error that says what does not fit.
  Engine(Backend& backend, Model& model, const EngineOptions& options);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();  // cancels what is open

  // Requests given together arrive together.
  void submit(std::vector<Request> requests);

  // These wait for the round under way.
  // While frozen no round runs, and open requests stay open.
  void freeze(bool is_frozen);
  void abort_open();
  // Of the device.
  void clear_cache();
  // Gives up the model and all that it holds on the device. Open requests wait for `load`, which they then read their
  // tokens again under; or, unless frozen, they fail for that reason.
  void unload(std::string reason);
  // After `unload`. The options must give the same context. Throws an Error, and stays unloaded, if they do not fit.
  void load(Model& model, const EngineOptions& options);

  [[nodiscard]] int context() const;
  [[nodiscard]] EngineStats stats() const;
  [[nodiscard]] std::vector<std::string> memory_plan() const;  // lines for people

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace lockstep
