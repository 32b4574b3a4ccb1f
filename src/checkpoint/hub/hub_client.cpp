#include "checkpoint/hub/hub_client.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <exception>
#include <nlohmann/json.hpp>
#include <thread>
#include <vector>

#include "base/error.h"
#include "checkpoint/config.h"
#include "checkpoint/files.h"
#include "checkpoint/hub/hub_cache.h"
#include "checkpoint/hub/retries.h"

namespace lockstep {

HubClient::HubClient(std::string repository, bool retries)
    : repository_(std::move(repository)), endpoint_(hub_endpoint()), retries_(retries), http_(hub_token()) {}

std::string HubClient::url_of(const std::string& revision, const std::string& file) const {
  return fmt::format("{}/{}/resolve/{}/{}", endpoint_, repository_, escape_url(revision), escape_url(file, "/"));
}

void HubClient::refuse_missing(const std::string& file) const {
  throw MissingHubFile(fmt::format("{}: the hub has no {} for it", repository_, file));
}

// Any other redirect describes the file itself, and leads where the token must not go.
bool HubClient::leads_within_hub(const std::string& url, const HttpReply& reply) const {
  if (reply.redirect.empty() || reply.headers.contains("x-linked-etag")) return false;
  const std::string target = url_origin(reply.redirect);
  const std::array<std::string, 4> trusted = {url, endpoint_, "https://huggingface.co", "https://hf.co"};
  return !target.empty() && std::ranges::count(trusted, target, url_origin) > 0;
}

HttpReply HubClient::ask(std::string& url, bool is_first) {
  constexpr int kMostRedirects = 20;
  for (int failures = 0, redirects = 0;;) {
    HttpReply reply = http_.head(url);
    if (leads_within_hub(url, reply)) {
      if (++redirects > kMostRedirects) fail("{}: the hub redirects more than {} times", repository_, kMostRedirects);
      url = reply.redirect;
    } else if (reply.failure.empty() && (reply.status < 400 || reply.status == 404)) {
      return reply;
    } else if (reply.status == 401 || reply.status == 403) {
      fail(
          "{}: no such folder, and the hub refuses it ({}): check the name, and HF_TOKEN if the model is gated or "
          "private",
          repository_, reply.problem());
    } else if (reply.status == 0 && is_first) {  // someone with no network should not wait for retries
      fail("{}: cannot reach the hub at {}: {}", repository_, url_origin(endpoint_), reply.problem());
    } else if (!retries_ || !wait_to_retry(reply, ++failures)) {
      fail("{}: the hub failed: {}", repository_, reply.problem());
    }
  }
}

std::string HubClient::resolve(const std::string& revision) {
  std::string url = url_of(revision, "config.json");
  const HttpReply reply = ask(url, true);
  if (reply.status == 404 && reply.header("x-error-code") == "EntryNotFound") refuse_missing("config.json");
  if (reply.status == 404)
    fail("{}: no such folder, and the hub has no such model at revision {}", repository_, revision);
  std::string commit = reply.header("x-repo-commit");
  if (!is_hexadecimal(commit, kSha1Digits)) {
    fail("{}: {} does not answer as a hub does: it names no commit", repository_, url_origin(endpoint_));
  }
  return commit;
}

HubListing HubClient::list(const std::string& revision) {
  constexpr size_t kMostBytes = size_t{32} << 20;
  const std::string url =
      fmt::format("{}/api/models/{}/revision/{}?blobs=true", endpoint_, repository_, escape_url(revision));
  std::string body;
  for (int failures = 1;; ++failures) {
    body.clear();
    const HttpReply reply = http_.get(
        url, {}, [&](uint64_t /*offset*/, std::string_view bytes) { return (body += bytes).size() < kMostBytes; });
    if (reply.status == 200 && reply.failure.empty()) break;
    if (!retries_ || body.size() >= kMostBytes || !wait_to_retry(reply, failures))
      fail("{}: the hub does not list its files: {}", repository_, reply.problem());
  }
  const Config facts(body, fmt::format("the hub's list of {}", repository_));
  HubListing listing{facts.text("sha")};
  if (!is_hexadecimal(listing.commit, kSha1Digits)) facts.refuse("sha", "a commit");
  for (const Config& file : facts.sections("siblings")) {
    const std::string name = file.text("rfilename");
    if ((is_gguf_name(name) || name.ends_with(".safetensors")) && stays_inside(name))
      listing.weight_files[name] = static_cast<uint64_t>(std::clamp(file.number("size", 0), 0.0, 1e15));
  }
  return listing;
}

std::optional<RemoteFile> HubClient::describe(const std::string& commit, const std::string& file) {
  RemoteFile remote{file, url_of(commit, file)};
  const HttpReply reply = ask(remote.url, false);
  if (reply.status == 404) return std::nullopt;
  const std::string tag = reply.header(reply.headers.contains("x-linked-etag") ? "x-linked-etag" : "etag");
  remote.hash = tag.substr(tag.starts_with("W/") ? 2 : 0);
  std::erase(remote.hash, '"');
  if (remote.hash.empty() || remote.hash.front() == '.' || escape_url(remote.hash) != remote.hash) {
    fail("{}: the hub gives {} no usable ETag", repository_, file);
  }
  remote.size_bytes = parse_count(reply.header("x-linked-size"));
  if (!remote.size_bytes) remote.size_bytes = reply.file_bytes();
  return remote;
}

void HubClient::for_each(size_t count, const std::function<void(HubClient&, size_t)>& work) {
  constexpr size_t kMostConnections = 8;
  std::vector<std::exception_ptr> failures(count);
  std::atomic<size_t> next = 0;
  const auto take_turns = [&](HubClient& client) {
    for (size_t index = next++; index < count; index = next++) {
      try {
        work(client, index);
      } catch (...) {
        failures[index] = std::current_exception();
        next = count;
      }
    }
  };
  std::vector<std::jthread> helpers;
  for (size_t helper = 1; helper < std::min(count, kMostConnections); ++helper) {
    helpers.emplace_back([&, client = HubClient(repository_, retries_)]() mutable { take_turns(client); });
  }
  take_turns(*this);
  helpers.clear();
  for (const std::exception_ptr& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }
}

}  // namespace lockstep
