#include "checkpoint/hub/hub.h"

#include <strings.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>

#include "base/error.h"
#include "base/log.h"
#include "base/progress.h"
#include "checkpoint/formats/matrices.h"
#include "checkpoint/formats/safetensors.h"
#include "checkpoint/hub/download.h"
#include "checkpoint/hub/hub_cache.h"

namespace lockstep {
namespace {

constexpr std::array kRequiredFiles = {"config.json", "tokenizer.json"};
constexpr std::array kOptionalFiles = {"generation_config.json", "tokenizer_config.json", "chat_template.jinja"};

HubName expect_hub_name(const std::string& text) {
  std::optional<HubName> name = parse_hub_name(text);
  if (!name) fail("{}: expected a hub name, OWNER/NAME[@REVISION]", text);
  return std::move(*name);
}

bool hub_is_offline() {
  const std::string value = environment("HF_HUB_OFFLINE");
  constexpr std::array kYes = {"1", "on", "yes", "true"};
  return std::ranges::any_of(kYes, [&](const char* yes) { return strcasecmp(value.c_str(), yes) == 0; });
}

std::string hub_endpoint() {
  const std::string endpoint = environment("HF_ENDPOINT");
  if (endpoint.empty()) return "https://huggingface.co";
  if (!endpoint.starts_with("http://") && !endpoint.starts_with("https://")) {
    fail("HF_ENDPOINT: expected a URL that starts with http:// or https://, found {}", endpoint);
  }
  return endpoint.substr(0, endpoint.find_last_not_of('/') + 1);
}

std::string hub_token() {
  std::string token = environment("HF_TOKEN");
  if (token.empty()) token = read_text_if_present(hub_home() / "token").value_or("");
  token = trim_space(token);
  if (token.find_first_of("\r\n") != std::string::npos) fail("HF_TOKEN: expected one line");
  return token;
}

std::vector<std::string> weight_files(const std::filesystem::path& snapshot) {
  if (!std::filesystem::exists(snapshot / kShardIndexFile)) return {kSingleShardFile};
  return indexed_shards(snapshot / kShardIndexFile);
}

// One revision's way from the hub into the cache.
class Pull {
 public:
  explicit Pull(const HubName& name)
      : name_(name), cache_(name.repository), endpoint_(hub_endpoint()), client_(hub_token()) {}

  std::filesystem::path run() {
    const HttpReply config = ask(url_of(name_.revision, "config.json"));
    if (config.status == 404 && config.header("x-error-code") == "EntryNotFound") refuse_missing("config.json");
    if (config.status == 404)
      fail("{}: no such folder, and the hub has no such model at revision {}", name_.repository, name_.revision);
    commit_ = config.header("x-repo-commit");
    if (!is_hexadecimal(commit_, kSha1Digits))
      fail("{}: {} does not answer as a hub does: it names no commit", name_.repository, endpoint_);
    // The small files come first, so that what is missing shows before the long wait.
    for (const char* file : kRequiredFiles) fetch({file}, true);
    refuse_unserved_formats(Config(read_text(cache_.snapshot(commit_) / "config.json"), "config.json"));
    for (const char* file : kOptionalFiles) fetch({file}, false);
    fetch({kShardIndexFile}, false);
    fetch(weight_files(cache_.snapshot(commit_)), true);
    // Last, so that a pull that breaks off leaves the older snapshot in use.
    cache_.remember_commit(name_.revision, commit_);
    return cache_.snapshot(commit_);
  }

 private:
  [[nodiscard]] std::string url_of(const std::string& revision, const std::string& file) const {
    return fmt::format("{}/{}/resolve/{}/{}", endpoint_, name_.repository, escape_url(revision), escape_url(file, "/"));
  }

  [[noreturn]] void refuse_missing(const std::string& file) const {
    const bool is_gguf = strcasestr(name_.repository.c_str(), "gguf") != nullptr;
    fail("{}: the hub has no {} for it{}", name_.repository, file,
         is_gguf ? "; only safetensors checkpoints are served, not GGUF" : "");
  }

  // Returns a success, a 404, or a redirect to where a large file is stored.
  HttpReply ask(std::string url) {
    constexpr int kMostRedirects = 10;
    for (int failures = 0, redirects = 0;;) {
      HttpReply reply = client_.head(url);
      const std::string location = reply.header("location");
      if (reply.status / 100 == 3 && location.starts_with('/') && ++redirects <= kMostRedirects) {
        url = endpoint_.substr(0, endpoint_.find('/', endpoint_.find("//") + 2)) + location;
      } else if (reply.failure.empty() && (reply.status < 400 || reply.status == 404)) {
        return reply;
      } else if (reply.status == 401 || reply.status == 403) {
        fail(
            "{}: no such folder, and the hub refuses it ({}): check the name, and HF_TOKEN if the model is gated or "
            "private",
            name_.repository, reply.problem());
      } else if (reply.status == 0 && commit_.empty()) {  // someone with no network should not wait for retries
        fail("{}: cannot reach the hub at {}: {}", name_.repository, endpoint_, reply.problem());
      } else if (!is_worth_retrying(reply) || !wait_to_retry(++failures)) {
        fail("{}: the hub failed: {}", name_.repository, reply.problem());
      }
    }
  }

  std::optional<RemoteFile> describe(const std::string& file) {
    RemoteFile remote{file, url_of(commit_, file)};
    const HttpReply reply = ask(remote.url);
    if (reply.status == 404) return std::nullopt;
    const std::string tag = reply.header(reply.headers.contains("x-linked-etag") ? "x-linked-etag" : "etag");
    remote.hash = tag.substr(tag.starts_with("W/") ? 2 : 0);
    std::erase(remote.hash, '"');
    if (remote.hash.empty() || remote.hash.front() == '.' || escape_url(remote.hash) != remote.hash) {
      fail("{}: the hub gives {} no usable ETag", name_.repository, file);
    }
    const std::string size = reply.header(reply.status == 200 ? "content-length" : "x-linked-size");
    uint64_t size_bytes = 0;
    if (std::from_chars(size.data(), size.data() + size.size(), size_bytes).ec == std::errc())
      remote.size_bytes = size_bytes;
    return remote;
  }

  void expect_disk_space(const std::vector<RemoteFile>& files) const {
    uint64_t needed_bytes = 0;
    for (const RemoteFile& file : files) {
      if (std::filesystem::exists(cache_.blob(file.hash))) continue;
      const std::filesystem::path partial = partial_path(cache_.blob(file.hash));
      const uint64_t held_bytes = std::filesystem::exists(partial) ? std::filesystem::file_size(partial) : 0;
      needed_bytes += std::max(file.size_bytes.value_or(0), held_bytes) - held_bytes;
    }
    std::filesystem::create_directories(cache_.folder());
    const uint64_t free_bytes = std::filesystem::space(cache_.folder()).available;
    if (needed_bytes > free_bytes) {
      fail("{}: not enough disk space: it needs {} more, and {} has {} free; HF_HOME moves the cache", name_.repository,
           format_bytes(needed_bytes), hub_cache_folder().string(), format_bytes(free_bytes));
    }
  }

  void fetch(const std::vector<std::string>& files, bool required) {
    constexpr uint64_t kWorthMentioningBytes = 32 << 20;
    std::vector<RemoteFile> lacking;
    for (const std::string& file : files) {
      if (std::filesystem::exists(cache_.snapshot(commit_) / file)) continue;
      if (std::optional<RemoteFile> remote = describe(file)) {
        lacking.push_back(std::move(*remote));
      } else if (required) {
        refuse_missing(file);
      } else {
        cache_.remember_absent(commit_, file);
      }
    }
    if (!lacking.empty()) expect_disk_space(lacking);
    for (const RemoteFile& file : lacking) {
      if (file.size_bytes >= kWorthMentioningBytes)
        log_info("Downloading {} of {} ({})", file.name, name_.repository, format_bytes(*file.size_bytes));
      download_file(client_, file, cache_.blob(file.hash), cache_.lock_file(file.hash));
      cache_.link(commit_, file.name, file.hash);
    }
  }

  HubName name_;
  CachedRepository cache_;
  std::string endpoint_;
  HttpClient client_;
  std::string commit_;
};

}  // namespace

bool is_whole_snapshot(const std::filesystem::path& snapshot) {
  const auto is_there = [&](const std::string& file) { return std::filesystem::exists(snapshot / file); };
  return std::ranges::all_of(kRequiredFiles, is_there) && std::ranges::all_of(weight_files(snapshot), is_there);
}

std::filesystem::path pull_model(const std::string& name) {
  if (hub_is_offline()) return find_or_pull_model(name);
  return Pull(expect_hub_name(name)).run();
}

std::filesystem::path find_or_pull_model(const std::string& name) {
  const HubName hub_name = expect_hub_name(name);
  const CachedRepository cache(hub_name.repository);
  const std::optional<std::string> commit = cache.commit_of(hub_name.revision);
  if (!commit || !is_whole_snapshot(cache.snapshot(*commit))) {
    if (hub_is_offline())
      fail("{}: no such folder, it is not in {}, and HF_HUB_OFFLINE is set", name, hub_cache_folder().string());
    return Pull(hub_name).run();
  }
  // Another program may have fetched only the files that it needed.
  const bool is_settled = std::ranges::all_of(kOptionalFiles, [&](const char* file) {
    return std::filesystem::exists(cache.snapshot(*commit) / file) || cache.is_known_absent(*commit, file);
  });
  try {
    if (!is_settled && !hub_is_offline()) Pull({hub_name.repository, *commit}).run();
  } catch (const std::runtime_error& error) {
    log_info("Using the cached files as they are. {}", error.what());
  }
  return cache.snapshot(*commit);
}

}  // namespace lockstep
