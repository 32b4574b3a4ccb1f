// What the engine's tests share: toys on the backend that LOCKSTEP_BACKEND names, and a scheduler stepped by hand.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "chosen_backend.h"
#include "diagnostics/verify/replies.h"
#include "engine/scheduler.h"
#include "forwarding_device.h"

namespace lockstep {

inline constexpr const char* kFlashToy = "flash-next";
inline constexpr const char* kQwenToy = "qwen3.5";
inline constexpr const char* kLlamaToy = "tiny-llama";

class ToyTest : public NeedsChosenBackend {
 protected:
  static Backend& backend();
  static Model& toy(const std::string& name = kFlashToy);
};

// Three drafts whatever they cost, so that nothing depends on timing.
EngineOptions toy_options();

// Random ids that every toy has.
std::vector<Token> toy_prompt(int tokens, uint64_t seed);
std::vector<Token> joined(std::vector<Token> first, std::span<const Token> second);
// Even seeds are greedy.
Request toy_request(std::vector<Token> prompt, int max_tokens, uint64_t seed = 0);

class Probe : public ReplyKeeper {
 public:
  using ReplyKeeper::so_far;

  bool on_token(const ScoredToken& token) override {
    return ReplyKeeper::on_token(token) && std::ssize(so_far().tokens) != stop_after;
  }
  void on_finish(const Outcome& outcome) override {
    ReplyKeeper::on_finish(outcome);
    reply = take();
    finished = true;
  }
  [[nodiscard]] bool paused() const override { return pause; }
  [[nodiscard]] size_t tokens() const { return finished ? reply.tokens.size() : so_far().tokens.size(); }

  int stop_after = -1;
  bool pause = false;
  bool finished = false;
  KeptReply reply;
};

class Stepper {
 public:
  Stepper(Backend& backend, Model& model, const EngineOptions& options)
      : model_(model.info()), scheduler_(backend, model, options) {}

  // The request's watcher is a Probe, or it is given one.
  std::shared_ptr<Probe> add(Request request);
  bool step();
  // Steps until no lane has anything to do.
  void drain();
  KeptReply run(Request request);
  // With the expected reply fed as drafts, spoiled at each depth in turn.
  KeptReply run_fed(Request request, const KeptReply& expected);
  // Plain, alone and read afresh.
  KeptReply fresh(Request request);

  [[nodiscard]] EngineStats stats() const { return scheduler_.stats(); }
  [[nodiscard]] const MemoryPlan& plan() const { return scheduler_.memory_plan(); }

 private:
  const ModelInfo& model_;
  Scheduler scheduler_;
};

testing::AssertionResult same_reply(const KeptReply& expected, const KeptReply& found);

// Has any backend taken for a GPU: passes are padded, and a key replays the work that it was first given.
class PretendDevice : public ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;

  [[nodiscard]] DeviceInfo info() const override {
    DeviceInfo device = ForwardingDevice::info();
    device.traits = {};
    return device;
  }
  // Memory starts as NaN, as it may on a device.
  Buffer allocate(size_t size_bytes) override;
  void record(uint64_t key, const std::function<void()>& work) override;
  void replay(uint64_t key, const std::function<void()>& work) override;

  int late_recordings = 0;

 private:
  std::map<uint64_t, std::function<void()>> recorded_;
};

}  // namespace lockstep
