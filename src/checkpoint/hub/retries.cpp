#include "checkpoint/hub/retries.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <optional>
#include <thread>

#include "base/error.h"
#include "base/log.h"

namespace lockstep {
namespace {

constexpr int kMostRetries = 5;
constexpr int kLongestBackoffSeconds = 8;
constexpr uint64_t kLongestWaitSeconds = 3600;
constexpr std::array kPassingStatuses = {408, 429, 500, 502, 503, 504};

// The first limit in `RateLimit: "api";r=0;t=55`, which has r requests left and starts anew in t seconds.
std::optional<uint64_t> seconds_until_reset(std::string limits) {
  std::erase(limits, ' ');
  limits.resize(std::min(limits.size(), limits.find(',')));
  constexpr std::string_view kSpent = ";r=0;t=";
  const size_t at = limits.find(kSpent);
  if (at == std::string::npos) return std::nullopt;
  const std::string_view rest = std::string_view(limits).substr(at + kSpent.size());
  return parse_count(rest.substr(0, rest.find(';')));
}

}  // namespace

bool wait_to_retry(const HttpReply& reply, int failures) {
  const bool may_pass = !reply.failure.empty() || std::ranges::count(kPassingStatuses, reply.status) > 0;
  if (!may_pass || failures > kMostRetries) return false;
  std::optional<uint64_t> asked = reply.status == 429 ? seconds_until_reset(reply.header("ratelimit")) : std::nullopt;
  if (!asked) asked = parse_count(reply.header("retry-after"));
  if (asked > kLongestWaitSeconds) fail("the hub answers {}, and asks for a wait of {} s", reply.problem(), *asked);
  const int seconds = asked ? static_cast<int>(*asked) + 1 : std::min(1 << (failures - 1), kLongestBackoffSeconds);
  log_info("Asking the hub again in {} s: {}", seconds, reply.problem());
  std::this_thread::sleep_for(std::chrono::seconds(seconds));
  return true;
}

}  // namespace lockstep
