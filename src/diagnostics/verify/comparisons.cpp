#include "diagnostics/verify/comparisons.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <utility>

#include "base/error.h"
#include "base/progress.h"
#include "engine/memory/memory_plan.h"

namespace lockstep {
namespace {

constexpr int kFedDrafts = 4;
constexpr int kShortPrompt = 64;
constexpr int kCostlyPrompt = 8192;  // from here on, a comparison reads a prompt only once

KeptReply expect_success(KeptReply reply) {
  if (reply.outcome.finish == Finish::kError) fail("a request failed: {}", reply.outcome.error);
  return reply;
}

int prompt_size(const Specimen& specimen) { return static_cast<int>(specimen.request.prompt.size()); }

// Compares `found` with the reference's tokens from `skipped` on.
void compare(Finding& finding, std::span<const Specimen> specimens, size_t index, std::span<const KeptToken> found,
             int skipped = 0) {
  const Specimen& specimen = specimens[index];
  const auto at = first_difference(std::span(specimen.reference.tokens).subspan(skipped), found);
  if (at && (!finding.difference || index < finding.difference->specimen)) {
    finding.difference = {index, prompt_size(specimen) + skipped + *at};
  }
}

Request drafted_request(const Specimen& specimen, bool fed) {
  Request request = specimen.request;
  request.draft = true;
  auto keeper = std::make_shared<ReplyKeeper>();
  if (fed) keeper->feed(specimen.reference.ids(), kFedDrafts);
  request.watcher = keeper;
  return request;
}

// The specimen with the first `tokens` of its reply moved into its prompt.
Request continued_request(const Specimen& specimen, int tokens) {
  Request request = specimen.request;
  const std::vector<Token> reply = specimen.reference.ids();
  request.prompt.insert(request.prompt.end(), reply.begin(), reply.begin() + tokens);
  request.max_tokens -= tokens;
  return request;
}

// A request that wants no log-probabilities may go through lm_head's screen, and is compared by its tokens.
std::vector<KeptToken> screened_reply(Engine& engine, const Specimen& specimen) {
  Request request = drafted_request(specimen, true);
  request.logprobs = false;
  request.top_logprobs = 0;
  std::vector<KeptToken> tokens = expect_success(run_alone(engine, std::move(request))).tokens;
  for (size_t at = 0; at < std::min(tokens.size(), specimen.reference.tokens.size()); ++at) {
    if (tokens[at].token == specimen.reference.tokens[at].token) tokens[at] = specimen.reference.tokens[at];
  }
  return tokens;
}

// An MTP layer may be never right or never wrong, so the plain reply is fed back as drafts too.
Finding compare_drafted(Engine& engine, const EngineOptions& options, std::span<const Specimen> specimens) {
  Finding finding;
  Outcome own;
  Outcome fed;
  for (size_t index = 0; index < specimens.size(); ++index) {
    for (Outcome* total : {&fed, &own}) {
      if (total == &own && prompt_size(specimens[index]) >= kCostlyPrompt) continue;
      const KeptReply reply = expect_success(run_alone(engine, drafted_request(specimens[index], total == &fed)));
      compare(finding, specimens, index, reply.tokens);
      total->drafted += reply.outcome.drafted;
      total->accepted += reply.outcome.accepted;
    }
    if (prompt_size(specimens[index]) <= kShortPrompt)
      compare(finding, specimens, index, screened_reply(engine, specimens[index]));
  }
  finding.exercised = fmt::format("{} drafts kept and {} rejected; of those fed from the plain reply, {} and {}",
                                  own.accepted, own.drafted - own.accepted, fed.accepted, fed.drafted - fed.accepted);
  if (options.drafts == 0) {
    finding.shortfall = "--drafts 0 allows no drafts";
  } else if (fed.accepted == 0 || fed.accepted == fed.drafted) {
    finding.shortfall = "drafts were not both kept and rejected";
  }
  return finding;
}

// Every specimen once, then the short ones again until all lanes are taken: plain, drafted and fed in turn.
Finding compare_together(Engine& engine, const EngineOptions& options, std::span<const Specimen> specimens,
                         bool cache) {
  const size_t short_ones =
      std::ranges::count_if(specimens, [](const Specimen& one) { return prompt_size(one) <= kShortPrompt; });
  std::vector<size_t> chosen;
  std::vector<Request> requests;
  for (size_t count = 0; count < specimens.size() || (short_ones > 0 && std::cmp_less(count, options.parallel));
       ++count) {
    chosen.push_back(count < specimens.size() ? count : count % short_ones);
    const Specimen& specimen = specimens[chosen.back()];
    requests.push_back(count % 3 == 2 ? specimen.request : drafted_request(specimen, count % 3 == 0));
    requests.back().cache = cache;
  }
  const std::vector<KeptReply> replies = run_together(engine, std::move(requests));
  Finding finding;
  int streams = 0;
  int rounds = 0;
  for (size_t count = 0; count < replies.size(); ++count) {
    compare(finding, specimens, chosen[count], expect_success(replies[count]).tokens);
    streams += replies[count].outcome.shared_rounds > 0 ? 1 : 0;
    rounds += replies[count].outcome.shared_rounds;
  }
  finding.exercised = fmt::format("{} of {} streams shared a round, {} times in all", streams, replies.size(), rounds);
  if (streams < 2) finding.shortfall = options.parallel == 1 ? "--parallel 1 has one lane" : "no round was shared";
  return finding;
}

Finding compare_concurrent(Engine& engine, const EngineOptions& options, std::span<const Specimen> specimens) {
  return compare_together(engine, options, specimens, false);
}

void compare_alone(Finding& finding, Engine& engine, std::span<const Specimen> specimens, bool cache) {
  for (size_t index = 0; index < specimens.size(); ++index) {
    Request request = specimens[index].request;
    request.cache = cache;
    compare(finding, specimens, index, expect_success(run_alone(engine, std::move(request))).tokens);
  }
}

class PassingFolder {
 public:
  explicit PassingFolder(const std::filesystem::path& parent) : path_(parent / "lockstep-verify-XXXXXX") {
    if (mkdtemp(path_.data()) == nullptr) fail("cannot make a folder in {}", parent.string());
  }
  PassingFolder(const PassingFolder&) = delete;
  PassingFolder& operator=(const PassingFolder&) = delete;
  ~PassingFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  [[nodiscard]] const std::string& path() const { return path_; }

 private:
  std::string path_;
};

// From a snapshot inside a pass, from the end of a prompt, and from the end of a drafted reply.
Finding compare_resumed(Engine& engine, const EngineOptions& /*options*/, std::span<const Specimen> specimens) {
  constexpr int kCutReply = 10;  // it ends with rows pending
  Finding finding;
  int resumed = 0;
  int requests = 0;
  for (size_t index = 0; index < specimens.size(); ++index) {
    const Specimen& specimen = specimens[index];
    const auto run_cached = [&](Request request) {
      request.cache = true;
      request.cache_salt = std::to_string(index);
      KeptReply reply = expect_success(run_alone(engine, std::move(request)));
      resumed += reply.outcome.cached_tokens;
      requests += reply.outcome.cached_tokens > 0 ? 1 : 0;
      return reply;
    };
    Request start = specimen.request;
    start.prompt.resize(ceil_div(2 * prompt_size(specimen), 3));
    std::erase_if(start.pictures, [&](const PlacedPicture& one) { return one.end() > std::ssize(start.prompt); });
    start.max_tokens = 0;
    run_cached(start);
    Request cut = drafted_request(specimen, true);
    cut.max_tokens = kCutReply;
    std::vector<KeptToken> joined = run_cached(cut).tokens;
    const std::vector<KeptToken> rest = run_cached(continued_request(specimen, kCutReply)).tokens;
    joined.insert(joined.end(), rest.begin(), rest.end());
    compare(finding, specimens, index, joined);
    compare(finding, specimens, index, run_cached(specimen.request).tokens);
  }
  finding.exercised = fmt::format("{} tokens resumed by {} requests", resumed, requests);
  if (resumed == 0) finding.shortfall = "the prompt cache is off, or too small to keep a prompt";
  return finding;
}

Finding compare_chunked(Engine& engine, const EngineOptions& /*options*/, std::span<const Specimen> specimens) {
  Finding finding;
  int passes = 0;
  int whole_passes = 0;
  for (size_t index = 0; index < specimens.size(); ++index) {
    const Specimen& specimen = specimens[index];
    const int whole = specimen.reference.outcome.prompt_passes;
    Request request = specimen.request;
    request.prompt_chunk = (prompt_size(specimen) / whole / (index % 2 == 0 ? 7 : 3)) | 1;
    const KeptReply reply = expect_success(run_alone(engine, request));
    compare(finding, specimens, index, reply.tokens);
    passes += reply.outcome.prompt_passes;
    whole_passes += whole;
  }
  finding.exercised = fmt::format("{} prompts read in {} passes, against {}", specimens.size(), passes, whole_passes);
  if (passes == whole_passes) finding.shortfall = "the prompts were cut the same way both times";
  return finding;
}

Finding compare_scored(Engine& engine, const EngineOptions& /*options*/, std::span<const Specimen> specimens) {
  Finding finding;
  for (size_t index = 0; index < specimens.size(); ++index) {
    Request request = continued_request(specimens[index], kSpecimenReplyTokens);
    request.score_prompt = true;
    const KeptReply reply = expect_success(run_alone(engine, request));
    compare(finding, specimens, index, std::span(reply.prompt).last(kSpecimenReplyTokens));
  }
  finding.exercised = fmt::format("{} reply tokens read back as prompts", specimens.size() * kSpecimenReplyTokens);
  return finding;
}

}  // namespace

const std::array<Comparison, 5> kComparisons = {{{"drafted = plain", compare_drafted},
                                                 {"concurrent = solo", compare_concurrent},
                                                 {"resumed = fresh", compare_resumed},
                                                 {"chunked = whole", compare_chunked},
                                                 {"scored = generated", compare_scored}}};

// The device's cache holds the longest specimen and no more, so the others come back: alone from host memory, and then
// together from a folder, after a restart.
Finding compare_restored(Backend& backend, Model& model, EngineOptions options, std::span<const Specimen> specimens) {
  if (options.prompt_cache_gib == 0) return {.shortfall = "the prompt cache is off"};
  const LayerBytes& bytes = model.info().lane_bytes;
  const size_t longest = bytes.slot + bytes.page * pages_for(prompt_size(specimens.back()) + kSpecimenReplyTokens);
  const PassingFolder folder(options.prompt_cache_dir.empty() ? std::filesystem::temp_directory_path()
                                                              : std::filesystem::path(options.prompt_cache_dir));
  options.prompt_cache_gib = static_cast<double>(longest) / static_cast<double>(gibibytes(1));
  options.prompt_cache_host_gib = 3 * static_cast<double>(specimens.size()) * *options.prompt_cache_gib;
  options.prompt_cache_dir = folder.path();
  options.weights_identity = "verified";
  options.archives_all = true;
  Finding finding;
  uint64_t from_host = 0;
  {
    Engine engine(backend, model, options);
    for (int turn = 0; turn < 2; ++turn) compare_alone(finding, engine, specimens, true);
    from_host = engine.stats().restored_tokens;
  }
  Engine engine(backend, model, options);
  if (const Finding together = compare_together(engine, options, specimens, true); !finding.difference)
    finding.difference = together.difference;
  const uint64_t from_disk = engine.stats().restored_tokens;
  finding.exercised = fmt::format("{} tokens came back from host memory, and {} from a folder", from_host, from_disk);
  if (from_host == 0 || from_disk == 0) finding.shortfall = "only " + finding.exercised;
  return finding;
}

Finding compare_alone_again(Engine& engine, std::span<const Specimen> specimens) {
  Finding finding;
  compare_alone(finding, engine, specimens, false);
  return finding;
}

Finding compare_small_card(Backend& backend, Model& model, const EngineOptions& options,
                           std::span<const Specimen> specimens) {
  Engine engine(backend, model, options);
  Finding finding{compare_concurrent(engine, options, specimens).difference};
  compare_alone(finding, engine, specimens, false);
  const ExpertTraffic traffic = engine.stats().experts;
  finding.exercised = fmt::format("{} hits, {} misses and {} fetched", traffic.hits, traffic.misses,
                                  format_bytes(traffic.fetched_bytes));
  if (traffic.misses == 0) finding.shortfall = "no expert was missed";
  return finding;
}

Specimen make_specimen(Engine& engine, std::vector<Token> prompt, const SamplingSettings& settings,
                       std::vector<PlacedPicture> pictures) {
  const Request request{.prompt = std::move(prompt),
                        .pictures = std::move(pictures),
                        .max_tokens = kSpecimenReplyTokens,
                        .sampling = settings,
                        .top_logprobs = 3,
                        .draft = false,
                        .cache = false};
  return {request, expect_success(run_alone(engine, request))};
}

}  // namespace lockstep
