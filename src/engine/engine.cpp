#include "engine/engine.h"

#include <condition_variable>
#include <mutex>
#include <thread>

#include "base/log.h"
#include "engine/scheduler.h"

namespace lockstep {

// The scheduler's thread, and all that other threads share with it.
class Engine::Loop {
 public:
  Loop(Backend& backend, Model& model, const EngineOptions& options)
      : model_(model.info()),
        scheduler_(backend, model, options),
        stats_(scheduler_.stats()),
        thread_([this] { run(); }) {}
  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;

  ~Loop() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    wake_.notify_one();
    thread_.join();
  }

  [[nodiscard]] const MemoryPlan& plan() const { return scheduler_.memory_plan(); }

  // Sequences are made on the caller's thread, since a long prompt takes a while to check and hash.
  void submit(std::vector<Request> requests) {
    std::vector<SequencePtr> sequences;
    sequences.reserve(requests.size());
    for (Request& request : requests) {
      sequences.push_back(std::make_shared<Sequence>(std::move(request), model_, plan().context));
    }
    {
      const std::lock_guard lock(mutex_);
      arrivals_.insert(arrivals_.end(), sequences.begin(), sequences.end());
    }
    wake_.notify_one();
  }

  [[nodiscard]] EngineStats stats() const {
    const std::lock_guard lock(mutex_);
    EngineStats stats = stats_;
    stats.waiting += static_cast<int>(arrivals_.size());
    return stats;
  }

 private:
  static constexpr std::chrono::milliseconds kPausedPoll{2};

  [[nodiscard]] bool has_work() const { return fatal_error_.empty() && scheduler_.has_work(); }

  void run() {
    for (bool busy = false; receive(busy);) {
      busy = step();
      publish();
    }
    scheduler_.end_all(Finish::kCancelled, "", ended_);
    publish();
    constexpr double kMostSavingSeconds = 20;
    for (const Instant start = now(); has_work() && seconds_since(start) < kMostSavingSeconds;) {
      step();
      std::this_thread::sleep_for(kPausedPoll);
    }
  }

  // Takes in what has arrived, and sleeps first if there is nothing to do. False once the engine is to stop.
  bool receive(bool busy) {
    std::unique_lock lock(mutex_);
    const auto woken = [&] { return stopping_ || !arrivals_.empty(); };
    if (!has_work()) {
      wake_.wait_for(lock, std::chrono::seconds(1), woken);  // others may change the folder, and so the counts
      await_burst(lock);
    } else if (!busy) {
      wake_.wait_for(lock, kPausedPoll, woken);
    }
    stats_.waiting += static_cast<int>(arrivals_.size());
    for (SequencePtr& sequence : arrivals_) scheduler_.add(std::move(sequence));
    arrivals_.clear();
    return !stopping_;
  }

  // Requests that were sent together arrive a little apart. A pass reads most weights whatever its rows, so a short
  // wait that lets them share one beats making all but the first wait for a pass of their own.
  void await_burst(std::unique_lock<std::mutex>& lock) {
    constexpr std::chrono::microseconds kQuiet(250);
    constexpr int kMostWaits = 24;
    size_t seen = 0;
    for (int waits = 0; waits < kMostWaits && arrivals_.size() > seen; ++waits) {
      seen = arrivals_.size();
      wake_.wait_for(lock, kQuiet, [&] { return stopping_; });
    }
  }

  bool step() {
    try {
      if (fatal_error_.empty()) return scheduler_.step(ended_);
    } catch (const std::exception& error) {
      fatal_error_ = std::string("the engine has stopped: ") + error.what();
      log_line(fatal_error_);
    }
    scheduler_.end_all(Finish::kError, fatal_error_, ended_);
    return false;
  }

  // The counts come first, so that whoever hears of an end finds it in them.
  void publish() {
    {
      const std::lock_guard lock(mutex_);
      stats_ = scheduler_.stats();
      stats_.fatal_error = fatal_error_;
    }
    for (const SequencePtr& sequence : ended_) {
      try {
        if (sequence->request.watcher) sequence->request.watcher->on_finish(sequence->outcome);
      } catch (const std::exception& error) {
        log_info("a reply could not be finished: {}", error.what());
      }
      sequence->request.watcher.reset();
    }
    ended_.clear();
  }

  const ModelInfo& model_;
  Scheduler scheduler_;
  std::vector<SequencePtr> ended_;
  std::string fatal_error_;

  mutable std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<SequencePtr> arrivals_;
  EngineStats stats_;
  bool stopping_ = false;

  std::thread thread_;
};

Engine::Engine(Backend& backend, Model& model, const EngineOptions& options)
    : loop_(std::make_unique<Loop>(backend, model, options)) {}

Engine::~Engine() = default;

void Engine::submit(std::vector<Request> requests) { loop_->submit(std::move(requests)); }

int Engine::context() const { return loop_->plan().context; }

EngineStats Engine::stats() const { return loop_->stats(); }

std::vector<std::string> Engine::memory_plan() const { return loop_->plan().lines; }

}  // namespace lockstep
