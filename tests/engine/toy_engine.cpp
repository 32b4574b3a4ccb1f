#include "engine/toy_engine.h"

#include "base/error.h"
#include "checkpoint/checkpoint.h"

namespace lockstep {
namespace {

struct Toys {
  std::unique_ptr<Backend> backend = open_chosen_backend(1);
  std::map<std::string, std::unique_ptr<Checkpoint>> checkpoints;
  std::map<std::string, std::unique_ptr<Model>> models;
};

// Frees the toys after the last test, and so joins their threads. At exit a GPU's runtime may already be gone.
class ToyKeeper final : public testing::Environment {
 public:
  void TearDown() override { toys.reset(); }

  std::unique_ptr<Toys> toys;
};

auto* const toy_keeper = static_cast<ToyKeeper*>(testing::AddGlobalTestEnvironment(new ToyKeeper));

Toys& all_toys() {
  if (!toy_keeper->toys) toy_keeper->toys = std::make_unique<Toys>();
  return *toy_keeper->toys;
}

}  // namespace

Backend& ToyTest::backend() { return *all_toys().backend; }

Model& ToyTest::toy(const std::string& name) {
  Toys& toys = all_toys();
  if (!toys.models[name]) {
    toys.checkpoints[name] = std::make_unique<Checkpoint>("tests/models/" + name);
    toys.models[name] = load_model(*toys.checkpoints[name], *toys.backend);
  }
  return *toys.models[name];
}

EngineOptions toy_options() {
  return {.context = 512, .parallel = 4, .prompt_chunk = 256, .drafts = 3, .prompt_cache_gib = 0.06, .warm_up = false};
}

std::vector<Token> toy_prompt(int tokens, uint64_t seed) { return random_tokens(tokens, 250, seed); }

std::vector<Token> joined(std::vector<Token> first, std::span<const Token> second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Request toy_request(std::vector<Token> prompt, int max_tokens, uint64_t seed) {
  return {.prompt = std::move(prompt),
          .max_tokens = max_tokens,
          .sampling = {.temperature = seed % 2 == 0 ? 0 : 0.9,
                       .top_p = 0.95,
                       .seed = seed,
                       .top_k = seed % 3 == 0 ? 0 : 20},
          .top_logprobs = 2};
}

std::shared_ptr<Probe> Stepper::add(Request request) {
  if (!request.watcher) request.watcher = std::make_shared<Probe>();
  auto probe = std::static_pointer_cast<Probe>(request.watcher);
  scheduler_.add(std::make_shared<Sequence>(std::move(request), model_, plan().context));
  return probe;
}

bool Stepper::step() {
  std::vector<SequencePtr> ended;
  const bool busy = scheduler_.step(ended);
  for (const SequencePtr& sequence : ended) sequence->request.watcher->on_finish(sequence->outcome);
  return busy;
}

void Stepper::drain() {
  for (int steps = 0; step(); ++steps) {
    if (steps == 20000) fail("the scheduler does not come to an end");
  }
}

KeptReply Stepper::run(Request request) {
  const auto probe = add(std::move(request));
  drain();
  if (!probe->finished) fail("the scheduler stopped before the request ended");
  return probe->reply;
}

KeptReply Stepper::run_fed(Request request, const KeptReply& expected) {
  if (!request.watcher) request.watcher = std::make_shared<Probe>();
  std::static_pointer_cast<Probe>(request.watcher)->feed(expected.ids(), 3);
  return run(std::move(request));
}

KeptReply Stepper::fresh(Request request) {
  request.draft = false;
  request.cache = false;
  request.prompt_chunk = 0;
  request.watcher = nullptr;
  request.cancelled = nullptr;
  return run(std::move(request));
}

testing::AssertionResult same_reply(const KeptReply& expected, const KeptReply& found) {
  for (const KeptReply* reply : {&expected, &found}) {
    if (reply->outcome.finish == Finish::kError) return testing::AssertionFailure() << reply->outcome.error;
  }
  if (const auto at = first_difference(expected.prompt, found.prompt)) {
    return testing::AssertionFailure() << "the prompt's scores differ at " << *at;
  }
  if (const auto at = first_difference(expected.tokens, found.tokens)) {
    return testing::AssertionFailure() << "replies of " << expected.tokens.size() << " and " << found.tokens.size()
                                       << " tokens differ at " << *at;
  }
  return testing::AssertionSuccess();
}

Buffer PretendDevice::allocate(size_t size_bytes) {
  Buffer buffer = ForwardingDevice::allocate(size_bytes);
  const std::vector<uint8_t> dirt(size_bytes, 0xFF);
  upload(buffer.data(), dirt.data(), size_bytes);
  return buffer;
}

void PretendDevice::record(uint64_t key, const std::function<void()>& work) {
  if (recorded_.emplace(key, work).second) backend().ops.reserve_scratch(work, RunKind::kReal);  // runs no op
}

void PretendDevice::replay(uint64_t key, const std::function<void()>& work) {
  late_recordings += recorded_.contains(key) ? 0 : 1;
  recorded_.emplace(key, work).first->second();
}

}  // namespace lockstep
