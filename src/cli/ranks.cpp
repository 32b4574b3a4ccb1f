#include "cli/ranks.h"

#include <fcntl.h>

#include <csignal>
#include <sstream>

#include "backends/cuda/cuda.h"
#include "base/log.h"
#include "base/workers.h"
#include "checkpoint/checkpoint.h"
#include "cli/fetching.h"
#include "cli/loading.h"
#include "cli/version.h"
#include "ops/arithmetic_version.h"
#include "ranks/call.h"
#include "ranks/follower.h"
#include "ranks/leader.h"

namespace lockstep {
namespace {

// The two descriptors that a rank inherits from the one that started it.
constexpr const char* kSocketsVariable = "LOCKSTEP_RANK_SOCKETS";

// Rank 0 alone acts on most of these. They are compared so that no flag seems to hold and does not.
RankFacts compared_flags(const ServeFlags& flags) {
  const EngineOptions& engine = flags.engine;
  return {{"--tp", std::to_string(flags.ranks.count)},
          {"--context", std::to_string(engine.context)},
          {"--parallel", std::to_string(engine.parallel)},
          {"--prompt-chunk", std::to_string(engine.prompt_chunk)},
          {"--drafts", engine.drafts ? std::to_string(*engine.drafts) : "auto"},
          {"--no-vision", engine.picture_rows == 0 ? "given" : "not given"},
          {"--picture-tokens", std::to_string(engine.picture_rows > 0 ? engine.picture_rows : kUsualPictureRows)}};
}

RankFacts facts_of_rank(const ServeFlags& flags, const Backend& own, const Checkpoint& checkpoint) {
  const DeviceInfo device = own.device.info();
  RankFacts facts = compared_flags(flags);
  facts["the version"] =
      fmt::format("{} (arithmetic {}, calls {})", program_version(), kArithmeticVersion, kRankCallsVersion);
  facts["--backend"] = device.backend;
  facts[device.is_host ? "the instruction set" : "the GPU generation"] = device.generation;
  facts["the checkpoint"] = checkpoint.weights_identity().substr(0, 32);
  if (!device.is_host) facts["NCCL"] = nccl_version();
  return facts;
}

void follow_in_thread(const ServeFlags& flags, int rank, RankSockets sockets) {
  bool has_met = false;
  try {
    const std::unique_ptr<Backend> own = open_own_backend(flags);
    own->place.rank = rank;
    std::unique_ptr<Checkpoint> checkpoint = open_checkpoint(flags);
    sockets = greet_leader(std::move(sockets), rank, facts_of_rank(flags, *own, *checkpoint));
    has_met = true;
    follow_leader(*own, std::move(checkpoint), std::move(sockets));
  } catch (const std::exception& error) {
    // From then on rank 0 has the reason too.
    if (!has_met) log_info("rank {}: {}", rank, error.what());
  }
}

// A backend takes the first GPU that it sees. NCCL wants to see the others too.
std::string gpus_from(int rank) {
  std::vector<std::string> gpus = split_list(environment_text("CUDA_VISIBLE_DEVICES"));
  while (std::ssize(gpus) < cuda_device_count()) gpus.push_back(std::to_string(gpus.size()));
  gpus.resize(cuda_device_count());
  std::string list;
  for (size_t index = 0; index < gpus.size(); ++index)
    list += (index > 0 ? "," : "") + gpus[(index + rank) % gpus.size()];
  return list;
}

std::unique_ptr<Child> start_follower(const ServeFlags& flags, int rank, const RankSockets& sockets) {
  std::vector<std::string> words = {std::filesystem::read_symlink("/proc/self/exe"), "serve", "--backend=cuda",
                                    fmt::format("--rank={}", rank)};
  for (const auto& [name, value] : compared_flags(flags)) {
    if (value != "not given") words.push_back(value == "given" ? name : fmt::format("{}={}", name, value));
  }
  if (flags.device.gpu_memory_gib) words.push_back(fmt::format("--gpu-memory-gib={}", *flags.device.gpu_memory_gib));
  if (!flags.draft_model.empty()) words.push_back("--draft-model=" + flags.draft_model);
  if (!flags.mmproj.empty()) words.push_back("--mmproj=" + flags.mmproj);
  words.insert(words.end(), {"--", flags.model});
  for (const Descriptor* socket : {&sockets.calls, &sockets.pulse}) fcntl(socket->get(), F_SETFD, 0);
  const Child::Changes changes = {{"CUDA_VISIBLE_DEVICES", gpus_from(rank)},
                                  {kSocketsVariable, fmt::format("{} {}", sockets.calls.get(), sockets.pulse.get())}};
  return std::make_unique<Child>(words, changes, Child::Role::kService);
}

}  // namespace

std::unique_ptr<Backend> open_own_backend(const ServeFlags& flags) {
  const RankFlags& ranks = flags.ranks;
  if (ranks.rank.value_or(0) >= ranks.count)
    throw UsageError(fmt::format("--rank must be under --tp, which is {}", ranks.count));
  if (!ranks.master.empty() && (!ranks.rank || ranks.count == 1)) throw UsageError("--master needs --tp and --rank");
  BackendFlags device = flags.device;
  if (!ranks.rank && ranks.count > 1)
    device.threads = std::max((device.threads > 0 ? device.threads : usable_cores()) / ranks.count, 1);
  std::unique_ptr<Backend> own = open_backend(device);
  own->place = {ranks.rank.value_or(0), ranks.count};
  return own;
}

LocalRanks::~LocalRanks() {
  // They hold nothing that lasts, and one may have hung.
  for (const std::unique_ptr<Child>& child : children_) child->signal(SIGKILL);
}

std::unique_ptr<Backend> LocalRanks::lead(const ServeFlags& flags, const Backend& own, const Checkpoint& checkpoint) {
  const RankFlags& ranks = flags.ranks;
  const RankFacts facts = facts_of_rank(flags, own, checkpoint);
  if (ranks.rank) return lead_ranks(own, await_followers(ranks.master, ranks.master_port, ranks.count, facts));
  const bool is_host = own.device.info().is_host;
  std::vector<RankSockets> sockets;
  for (int rank = 1; rank < ranks.count; ++rank) {
    auto [near, far] = make_local_sockets();
    sockets.push_back(std::move(near));
    if (is_host) {
      threads_.emplace_back(follow_in_thread, flags, rank, std::move(far));
    } else {
      children_.push_back(start_follower(flags, rank, far));
    }
  }
  return lead_ranks(own, greet_followers(std::move(sockets), facts));
}

void serve_as_follower(const ServeFlags& flags) {
  const RankFlags& ranks = flags.ranks;
  int calls = -1;
  int pulse = -1;
  std::istringstream(environment_text(kSocketsVariable)) >> calls >> pulse;
  RankSockets sockets{Descriptor(calls), Descriptor(pulse)};
  if (pulse < 0) ranks.expect_master();
  const std::unique_ptr<Backend> own = open_own_backend(flags);
  fetch_fitting(flags, *own);
  std::unique_ptr<Checkpoint> checkpoint = open_checkpoint(flags);
  const int rank = own->place.rank;
  const RankFacts facts = facts_of_rank(flags, *own, *checkpoint);
  sockets = pulse < 0 ? find_leader(ranks.master, ranks.master_port, rank, facts)
                      : greet_leader(std::move(sockets), rank, facts);
  fmt::print("rank {} of {} on {}\n", rank, ranks.count, own->device.info().name);
  follow_leader(*own, std::move(checkpoint), std::move(sockets));
}

}  // namespace lockstep
