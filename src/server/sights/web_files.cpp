#include "server/sights/web_files.h"

#include <algorithm>
#include <chrono>

#include "base/error.h"
#include "checkpoint/hub/http.h"

namespace lockstep {
namespace {

constexpr int kMostRedirects = 5;
constexpr size_t kMostFetchedBytes = size_t{64} << 20;
constexpr std::chrono::seconds kMostFetchTime(20);

bool is_listed(const std::string& url, std::span<const std::string> hosts) {
  const std::string origin = url_origin(url);
  return !origin.empty() && std::ranges::any_of(hosts, [&](const std::string& host) {
    return origin == url_origin("http://" + host) || origin == url_origin("https://" + host);
  });
}

}  // namespace

std::string fetch_from_hosts(std::string url, std::span<const std::string> hosts, const std::function<void()>& check) {
  for (int redirects = 0; redirects <= kMostRedirects; ++redirects) {
    if (!is_listed(url, hosts)) {
      fail("it {} a web address whose host is not in {}: send a data URL", redirects == 0 ? "is" : "redirects to",
           kMediaHostsFlag);
    }
    check();
    std::string file;
    const HttpReply reply = HttpClient("").get_here(url, kMostFetchTime, [&](uint64_t, std::string_view bytes) {
      return file.append(bytes).size() <= kMostFetchedBytes;
    });
    if (file.size() > kMostFetchedBytes) fail("it is larger than {} MiB", kMostFetchedBytes >> 20);
    if (reply.status == 200 && reply.failure.empty()) return file;
    if (reply.redirect.empty()) fail("it cannot be fetched: '{}'", reply.problem());
    url = reply.redirect;
  }
  fail("it redirects more than {} times", kMostRedirects);
}

}  // namespace lockstep
