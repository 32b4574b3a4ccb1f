#include "engine/engine.h"

#include <condition_variable>
#include <future>
#include <mutex>
#include <thread>

#include "base/log.h"
#include "engine/scheduler.h"

namespace lockstep {

// The scheduler's thread, and all that other threads share with it.
class Engine::Loop {
 public:
  Loop(Backend& backend, Model& model, const EngineOptions& options)
      : backend_(backend),
        limits_{.vocabulary = model.info().vocabulary, .picture_rows = model.info().picture_rows},
        scheduler_(std::make_unique<Scheduler>(backend, model, options)),
        plan_(scheduler_->memory_plan()),
        stats_(scheduler_->stats()),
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

  [[nodiscard]] const MemoryPlan& plan() const { return plan_; }

  // Sequences are made on the caller's thread, since a long prompt takes a while to check and hash.
  void submit(std::vector<Request> requests) {
    std::vector<SequencePtr> sequences;
    sequences.reserve(requests.size());
    for (Request& request : requests) {
      sequences.push_back(std::make_shared<Sequence>(std::move(request), limits_, plan_.context));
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

  // Runs `work` on the scheduler's thread, between rounds, and throws what it does.
  void between_rounds(std::function<void()> work) {
    std::packaged_task<void()> task(std::move(work));
    std::future<void> done = task.get_future();
    {
      const std::lock_guard lock(mutex_);
      tasks_.push_back(std::move(task));
    }
    wake_.notify_one();
    done.get();
  }

  // These five are for that thread.
  void freeze(bool is_frozen) { is_frozen_ = is_frozen; }

  void abort_open() {
    for (const SequencePtr& sequence : held_) sequence->end(Finish::kAborted);
    if (scheduler_) scheduler_->abort_all();
  }

  void clear_cache() {
    if (scheduler_) scheduler_->clear_cache();
  }

  void unload(std::string reason) {
    unloaded_reason_ = std::move(reason);
    if (!scheduler_) return;
    scheduler_->retire(ended_);
    take_back_sequences();
    totals_ = scheduler_->stats();
    totals_.running = totals_.waiting = totals_.pages_used = 0;
    totals_.cache_bytes = totals_.host_cache_bytes = 0;
    scheduler_.reset();
    backend_.device.forget(0);
  }

  void load(Model& model, const EngineOptions& options) {
    try {
      scheduler_ = std::make_unique<Scheduler>(backend_, model, options, totals_);
    } catch (...) {
      backend_.device.forget(0);
      throw;
    }
  }

 private:
  static constexpr std::chrono::milliseconds kPausedPoll{2};

  [[nodiscard]] bool has_work() const {
    return !held_.empty() || (fatal_error_.empty() && scheduler_ && scheduler_->has_work());
  }

  void run() {
    for (bool busy = false; receive(busy);) {
      busy = step();
      publish();
    }
    end_all(Finish::kCancelled, "");
    publish();
    constexpr double kMostSavingSeconds = 20;
    is_frozen_ = false;
    for (const Instant start = now(); has_work() && seconds_since(start) < kMostSavingSeconds;) {
      step();
      std::this_thread::sleep_for(kPausedPoll);
    }
  }

  // Takes in what has arrived, and sleeps first if there is nothing to do. False once the engine is to stop.
  bool receive(bool busy) {
    std::unique_lock lock(mutex_);
    const auto woken = [&] { return stopping_ || !arrivals_.empty() || !tasks_.empty(); };
    if (!has_work()) {
      wake_.wait_for(lock, std::chrono::seconds(1), woken);  // others may change the folder, and so the counts
      await_burst(lock);
    } else if (!busy) {
      wake_.wait_for(lock, kPausedPoll, woken);
    }
    stats_.waiting += static_cast<int>(arrivals_.size());
    held_.insert(held_.end(), arrivals_.begin(), arrivals_.end());
    arrivals_.clear();
    std::vector<std::packaged_task<void()>> tasks = std::exchange(tasks_, {});
    const bool goes_on = !stopping_;
    lock.unlock();
    for (std::packaged_task<void()>& task : tasks) task();
    return goes_on;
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
      if (fatal_error_.empty()) backend_.device.expect_working();
      if (fatal_error_.empty() && scheduler_) {
        for (SequencePtr& sequence : std::exchange(held_, {})) scheduler_->add(std::move(sequence));
        if (!is_frozen_) return scheduler_->step(ended_);
        scheduler_->retire(ended_);
        return false;
      }
    } catch (const std::exception& error) {
      fatal_error_ = std::string("the engine has stopped: ") + error.what();
      log_line(fatal_error_);
    }
    if (!fatal_error_.empty() || !is_frozen_)
      end_all(Finish::kError, fatal_error_.empty() ? unloaded_reason_ : fatal_error_);
    for (const SequencePtr& sequence : held_) {
      sequence->poll(now());
      if (sequence->ended) ended_.push_back(sequence);
    }
    std::erase_if(held_, [](const SequencePtr& sequence) { return sequence->ended; });
    return false;
  }

  void take_back_sequences() {
    const std::vector<SequencePtr> open = scheduler_->release();
    held_.insert(held_.begin(), open.begin(), open.end());
  }

  void end_all(Finish finish, const std::string& error) {
    if (scheduler_) take_back_sequences();
    for (SequencePtr& sequence : std::exchange(held_, {})) {
      sequence->end(finish, error);
      ended_.push_back(std::move(sequence));
    }
  }

  // The counts come first, so that whoever hears of an end finds it in them.
  void publish() {
    {
      const std::lock_guard lock(mutex_);
      stats_ = scheduler_ ? scheduler_->stats() : totals_;
      stats_.waiting += static_cast<int>(held_.size());
      stats_.fatal_error = fatal_error_;
      if (!scheduler_ && !is_frozen_) stats_.unloaded_reason = unloaded_reason_;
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

  Backend& backend_;
  const ModelInfo limits_;
  std::unique_ptr<Scheduler> scheduler_;  // null while unloaded
  const MemoryPlan plan_;                 // the first one
  std::vector<SequencePtr> held_;         // that no scheduler has
  std::vector<SequencePtr> ended_;
  EngineStats totals_;  // of the last scheduler
  bool is_frozen_ = false;
  std::string unloaded_reason_;
  std::string fatal_error_;

  mutable std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<SequencePtr> arrivals_;
  std::vector<std::packaged_task<void()>> tasks_;
  EngineStats stats_;
  bool stopping_ = false;

  std::thread thread_;
};

Engine::Engine(Backend& backend, Model& model, const EngineOptions& options)
    : loop_(std::make_unique<Loop>(backend, model, options)) {}

Engine::~Engine() = default;

void Engine::submit(std::vector<Request> requests) { loop_->submit(std::move(requests)); }

void Engine::freeze(bool is_frozen) {
  loop_->between_rounds([&] { loop_->freeze(is_frozen); });
}

void Engine::abort_open() {
  loop_->between_rounds([&] { loop_->abort_open(); });
}

void Engine::clear_cache() {
  loop_->between_rounds([&] { loop_->clear_cache(); });
}

void Engine::unload(std::string reason) {
  loop_->between_rounds([&] { loop_->unload(std::move(reason)); });
}

void Engine::load(Model& model, const EngineOptions& options) {
  loop_->between_rounds([&] { loop_->load(model, options); });
}

int Engine::context() const { return loop_->plan().context; }

EngineStats Engine::stats() const { return loop_->stats(); }

std::vector<std::string> Engine::memory_plan() const { return loop_->plan().lines; }

}  // namespace lockstep
