// A follower starts each of its sockets with a greeting. Rank 0 answers on that of the calls: with a complaint, or once
// all have come, with an empty text. These stay the same in every version, so that another version can be named.
#include "ranks/meeting.h"

#include <fstream>
#include <nlohmann/json.hpp>
#include <optional>

#include "base/error.h"
#include "base/log.h"

namespace lockstep {
namespace {

struct Greeting {
  std::string program;
  int rank = 0;
  bool is_pulse = false;
  std::string machine;
  RankFacts facts;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Greeting, program, rank, is_pulse, machine, facts)

constexpr const char* kGreetedProgram = "lockstep";

std::string machine_identity() {
  std::string identity;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> identity;
  return identity;
}

void send_notice(const Descriptor& socket, const std::string& text) {
  const auto size = static_cast<uint16_t>(text.size());
  if (send_whole(socket, std::as_bytes(std::span(&size, 1)))) send_whole(socket, std::as_bytes(std::span(text)));
}

std::optional<std::string> receive_notice(const Descriptor& socket) {
  uint16_t size = 0;
  if (!receive_whole(socket, std::as_writable_bytes(std::span(&size, 1)))) return std::nullopt;
  std::string text(size, 0);
  return receive_whole(socket, std::as_writable_bytes(std::span(text))) ? std::optional(text) : std::nullopt;
}

std::optional<Greeting> receive_greeting(const Descriptor& socket) {
  try {
    auto greeting = nlohmann::json::parse(receive_notice(socket).value_or("")).get<Greeting>();
    const bool is_ours = greeting.program == kGreetedProgram && greeting.rank > 0;
    return is_ours ? std::optional(std::move(greeting)) : std::nullopt;
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  }
}

void expect_same_facts(const Descriptor& socket, Greeting greeting, const RankFacts& facts) {
  std::string complaint;
  for (const auto& [name, own] : facts) {
    const std::string& other = greeting.facts[name];
    if (other == own) continue;
    complaint += fmt::format("{} {} is {:.80} on rank 0, and {:.80} on rank {}",
                             complaint.empty() ? "the ranks differ:" : ";", name, own, other, greeting.rank);
  }
  if (complaint.empty()) return;
  send_notice(socket, complaint);
  throw Error(complaint);
}

Followers admit_all(Followers followers) {
  for (const RankSockets& sockets : followers.sockets) send_notice(sockets.calls, "");
  return followers;
}

void send_greeting(const Descriptor& socket, int rank, bool is_pulse, const RankFacts& facts) {
  send_notice(socket, nlohmann::json(Greeting{kGreetedProgram, rank, is_pulse, machine_identity(), facts}).dump());
}

}  // namespace

Followers await_followers(const std::string& host, int port, int ranks, const RankFacts& facts) {
  const Descriptor listener = listen_for_ranks(host, port);
  log_info("waiting for the other ranks on {} port {}", host, port);
  Followers followers{std::vector<RankSockets>(ranks - 1)};
  std::vector<bool> is_here(ranks);
  const auto is_missing = [](const RankSockets& sockets) { return sockets.calls.get() < 0 || sockets.pulse.get() < 0; };
  while (std::ranges::any_of(followers.sockets, is_missing)) {
    Descriptor socket = accept_rank(listener);
    limit_receiving(socket, std::chrono::seconds(3));
    const std::optional<Greeting> greeting = receive_greeting(socket);
    if (!greeting) continue;
    limit_receiving(socket, {});
    // Only that socket is read for the answer.
    if (!greeting->is_pulse) expect_same_facts(socket, *greeting, facts);
    if (greeting->rank >= ranks) continue;
    RankSockets& own = followers.sockets[greeting->rank - 1];
    // A rank that has started again takes the place of its earlier self.
    if (!greeting->is_pulse && own.calls.get() >= 0) continue;
    if (greeting->is_pulse) own = RankSockets();
    (greeting->is_pulse ? own.pulse : own.calls) = std::move(socket);
    is_here[greeting->rank] = greeting->machine == machine_identity();
  }
  followers.on_this_machine += static_cast<int>(std::ranges::count(is_here, true));
  return admit_all(std::move(followers));
}

Followers greet_followers(std::vector<RankSockets> sockets, const RankFacts& facts) {
  for (size_t index = 0; index < sockets.size(); ++index) {
    const std::optional<Greeting> greeting = receive_greeting(sockets[index].calls);
    if (!greeting) fail("rank {} did not start", index + 1);
    expect_same_facts(sockets[index].calls, *greeting, facts);
  }
  const int ranks = static_cast<int>(sockets.size()) + 1;
  return admit_all({std::move(sockets), ranks});
}

RankSockets find_leader(const std::string& host, int port, int rank, const RankFacts& facts) {
  log_info("waiting for rank 0 on {} port {}", host, port);
  Descriptor pulse = connect_to_leader(host, port);
  send_greeting(pulse, rank, true, facts);
  return greet_leader({connect_to_leader(host, port), std::move(pulse)}, rank, facts);
}

RankSockets greet_leader(RankSockets sockets, int rank, const RankFacts& facts) {
  send_greeting(sockets.calls, rank, false, facts);
  const std::optional<std::string> complaint = receive_notice(sockets.calls);
  if (!complaint) fail("rank 0 has gone, or has taken another rank {}", rank);
  if (!complaint->empty()) throw Error(*complaint);
  return sockets;
}

}  // namespace lockstep
