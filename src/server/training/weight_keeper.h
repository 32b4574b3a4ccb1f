#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "server/service.h"

namespace lockstep {

// What becomes of open requests when the server stops for a while.
enum class OpenRequests { kWait, kAbort, kKeep };

// Pauses a service, puts it to sleep, and changes its weights. An update builds the model and the engine's memory
// anew, as a start does, so nothing of the old weights is left and there are never two copies.
//
// Any thread may call, and the calls take turns. `check` is called while one waits, and may throw. A folder that is
// refused throws an Error, and changes nothing.
class WeightKeeper {
 public:
  using Check = std::function<void()>;

  // It replaces the checkpoint and the model that it is given.
  WeightKeeper(Service& service, Backend& backend, std::unique_ptr<Checkpoint>& checkpoint,
               std::unique_ptr<Model>& model, EngineOptions options);

  [[nodiscard]] bool is_paused() const { return is_paused_; }
  [[nodiscard]] bool is_asleep() const { return is_asleep_; }

  void pause(OpenRequests open, const Check& check);
  void resume();
  void clear_cache();
  // Without `frees_memory` it only stops the rounds.
  void sleep(bool frees_memory, OpenRequests open, const Check& check);
  // It wakes once "weights" and "kv_cache" have both been named. No tags name both.
  void wake(const std::vector<std::string>& tags);

  // An empty label counts the updates. While asleep, the weights are loaded on waking. Returns the label.
  std::string update(const std::filesystem::path& folder, std::string label, OpenRequests open, const Check& check);
  void load_adapter(const std::string& name, const std::filesystem::path& folder);
  // False if there is none of that name.
  bool unload_adapter(const std::string& name);

 private:
  void stop_rounds(OpenRequests open, const Check& check);
  void settle();
  void unload(std::string reason);
  void load(Checkpoint& checkpoint, const WeightsVersionPtr& version);
  // Returns why it cannot; empty if it has.
  std::string load_current();

  Service& service_;
  Backend& backend_;
  std::unique_ptr<Checkpoint>& checkpoint_;
  std::unique_ptr<Model>& model_;
  EngineOptions options_;
  ModelSurvey shapes_;  // without its outline

  std::mutex mutex_;
  std::set<std::string> sleeping_parts_;
  std::atomic<bool> is_paused_ = false;
  std::atomic<bool> is_asleep_ = false;
  int updates_ = 0;
};

}  // namespace lockstep
