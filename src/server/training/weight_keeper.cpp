#include "server/training/weight_keeper.h"

#include "base/log.h"
#include "engine/round/workspace.h"
#include "server/api/api_error.h"
#include "server/training/update_check.h"

namespace lockstep {
namespace {

constexpr size_t kMostAdapters = 256;

}  // namespace

WeightKeeper::WeightKeeper(Service& service, Backend& backend, std::unique_ptr<Checkpoint>& checkpoint,
                           std::unique_ptr<Model>& model, EngineOptions options)
    : service_(service),
      backend_(backend),
      checkpoint_(checkpoint),
      model_(model),
      options_(std::move(options)),
      shapes_(survey_model(*checkpoint, backend)) {
  shapes_.outline.reset();
  options_.context = service.engine.context();
}

void WeightKeeper::stop_rounds(OpenRequests open, const Check& check) {
  const bool is_stopped = is_paused_ || is_asleep_;
  service_.gate.set_open(false);
  try {
    if (open == OpenRequests::kWait && !is_stopped) service_.gate.await_empty(check);
  } catch (...) {
    settle();
    throw;
  }
  service_.engine.freeze(true);
  if (open == OpenRequests::kAbort) service_.engine.abort_open();
}

void WeightKeeper::settle() {
  service_.engine.freeze(is_paused_ || is_asleep_);
  service_.gate.set_open(!is_paused_ && !is_asleep_);
}

void WeightKeeper::pause(OpenRequests open, const Check& check) {
  const std::lock_guard lock(mutex_);
  stop_rounds(open, check);
  is_paused_ = true;
}

void WeightKeeper::resume() {
  const std::lock_guard lock(mutex_);
  is_paused_ = false;
  settle();
}

// The salt puts the host's and the folder's prefixes out of reach too, and those that open requests go on to leave.
void WeightKeeper::clear_cache() {
  service_.edition.change([](Edition& edition) { edition.cache_salt = fresh_id(""); });
  service_.engine.clear_cache();
}

void WeightKeeper::sleep(bool frees_memory, OpenRequests open, const Check& check) {
  const std::lock_guard lock(mutex_);
  stop_rounds(open, check);
  is_asleep_ = true;
  if (!frees_memory) return;
  sleeping_parts_ = {"weights", "kv_cache"};
  unload("the server is asleep");
}

void WeightKeeper::wake(const std::vector<std::string>& tags) {
  const std::lock_guard lock(mutex_);
  if (tags.empty()) sleeping_parts_.clear();
  for (const std::string& tag : tags) sleeping_parts_.erase(tag);
  if (!sleeping_parts_.empty()) return;
  const std::string failure = model_ ? "" : load_current();
  is_asleep_ = false;
  settle();
  if (!failure.empty()) throw ApiError(409, failure);
}

void WeightKeeper::unload(std::string reason) {
  service_.engine.unload(std::move(reason));
  model_.reset();
}

void WeightKeeper::load(Checkpoint& checkpoint, const WeightsVersionPtr& version) {
  try {
    model_ = load_for_engine(checkpoint, backend_, options_);
    static_cast<void>(checkpoint.identity());  // throws if a file has changed meanwhile
    service_.engine.load(*model_, service_.engine_options(options_, version));
  } catch (...) {
    model_.reset();
    throw;
  }
}

std::string WeightKeeper::load_current() {
  try {
    static_cast<void>(checkpoint_->identity());  // a file that has shrunk must not be read
    load(*checkpoint_, service_.edition.get()->weights);
    return {};
  } catch (const std::exception& error) {
    std::string reason = fmt::format("no weights are loaded until an update or a wake-up succeeds: {}", error.what());
    log_line(reason);
    unload(reason);
    return reason;
  }
}

std::string WeightKeeper::update(const std::filesystem::path& folder, std::string label, OpenRequests open,
                                 const Check& check) {
  const std::lock_guard lock(mutex_);
  auto next = std::make_unique<Checkpoint>(folder, *checkpoint_);
  expect_same_settings(service_, *checkpoint_, *next);
  expect_same_shapes(shapes_, survey_model(*next, backend_), options_.context);
  if (label.empty()) label = std::to_string(updates_ + 1);
  const auto version = std::make_shared<WeightsVersion>(WeightsVersion{label, next->identity()});

  stop_rounds(open, check);
  unload("the weights are being updated");
  try {
    if (sleeping_parts_.empty()) load(*next, version);
  } catch (const std::exception& error) {
    const std::string failure = load_current();
    settle();
    fail("{}. {}", error.what(), failure.empty() ? "The old weights serve again" : "Now " + failure);
  }
  checkpoint_ = std::move(next);
  service_.edition.change([&](Edition& edition) { edition.weights = version; });
  ++updates_;
  settle();
  return label;
}

void WeightKeeper::load_adapter(const std::string& name, const std::filesystem::path& folder) {
  if (name.empty() || name == service_.name) fail("an adapter needs a name of its own");
  const AdapterPtr adapter = read_adapter(folder, shapes_.info.adapter_sites);
  service_.edition.change([&](Edition& edition) {
    edition.adapters[name] = adapter;
    edition.has_had_adapters = true;
    if (edition.adapters.size() > kMostAdapters)
      fail("{} adapters are loaded, which is the most: unload one", kMostAdapters);
  });
}

bool WeightKeeper::unload_adapter(const std::string& name) {
  bool was_loaded = false;
  service_.edition.change([&](Edition& edition) { was_loaded = edition.adapters.erase(name) > 0; });
  return was_loaded;
}

}  // namespace lockstep
