#include "checkpoint/hub/hub.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/log.h"
#include "base/progress.h"
#include "checkpoint/formats/matrices.h"
#include "checkpoint/formats/safetensors.h"
#include "checkpoint/hub/hub_cache.h"
#include "checkpoint/hub/hub_client.h"
#include "checkpoint/hub/shard_header.h"
#include "checkpoint/settings/tokenizer_files.h"

namespace lockstep {
namespace {

constexpr std::array kRequiredFiles = {"config.json", "tokenizer.json"};
constexpr std::array kOptionalFiles = {
    "generation_config.json", "tokenizer_config.json",    "special_tokens_map.json",
    "chat_template.jinja",    "chat_template.json",       kDefaultTemplateFile,
    kToolTemplateFile,        "preprocessor_config.json", "video_preprocessor_config.json",
    "processor_config.json"};

HubName expect_hub_name(const std::string& text) {
  std::optional<HubName> name = parse_hub_name(text);
  if (!name) fail("{}: expected a hub name, OWNER/NAME[@REVISION]", text);
  return std::move(*name);
}

std::vector<std::string> weight_files(const std::filesystem::path& snapshot) {
  if (!std::filesystem::exists(snapshot / kShardIndexFile)) return {kSingleShardFile};
  return indexed_shards(snapshot / kShardIndexFile);
}

std::optional<std::string> whole_cached_commit(const HubName& name) {
  const CachedRepository cache(name.repository);
  std::optional<std::string> commit = cache.commit_of(name.revision);
  if (commit && !is_whole_snapshot(cache.snapshot(*commit))) commit.reset();
  return commit;
}

// One revision's way from the hub into the cache.
class Pull {
 public:
  // Fetches the small files, so that what is missing shows before the long wait.
  explicit Pull(const HubName& name, bool retries = true)
      : name_(name), cache_(name.repository), hub_(name.repository, retries), commit_(hub_.resolve(name.revision)) {
    for (const char* file : kRequiredFiles) download(find_lacking({file}, true));
    refuse_unserved_formats(Config(read_text(snapshot() / "config.json"), "config.json"));
    for (const char* file : kOptionalFiles) download(find_lacking({file}, false));
    download(find_lacking({kShardIndexFile}, false));
    shards_ = weight_files(snapshot());
    lacking_shards_ = find_lacking(shards_, true);
  }

  ModelPreview preview(const std::string& name) {
    ModelPreview preview{name, snapshot()};
    std::vector<Mapping> headers(lacking_shards_.size());
    hub_.for_each(headers.size(), [&](HubClient& client, size_t index) {
      headers[index] = fetch_shard_header(client.http(), lacking_shards_[index]);
    });
    for (size_t index = 0; index < headers.size(); ++index)
      preview.shards[lacking_shards_[index].name] = headers[index];
    for (const std::string& shard : shards_) {
      if (!preview.shards.contains(shard)) preview.shards[shard] = map_file(snapshot() / shard);
    }
    return preview;
  }

  std::filesystem::path finish(const std::string& name, const Vetting& vet) {
    expect_disk_space(lacking_shards_);
    if (vet && !lacking_shards_.empty()) vet(preview(name));
    download(lacking_shards_);
    // Last, so that a pull that breaks off leaves the older snapshot in use.
    cache_.remember_commit(name_.revision, commit_);
    return snapshot();
  }

 private:
  [[nodiscard]] std::filesystem::path snapshot() const { return cache_.snapshot(commit_); }

  // Links those that the cache holds for another commit.
  std::vector<RemoteFile> find_lacking(std::vector<std::string> files, bool required) {
    std::erase_if(files, [&](const std::string& file) { return std::filesystem::exists(snapshot() / file); });
    std::vector<std::optional<RemoteFile>> found(files.size());
    hub_.for_each(files.size(), [&](HubClient& client, size_t index) {
      found[index] = client.describe(commit_, files[index]);
      if (!found[index] && required) client.refuse_missing(files[index]);
    });
    std::vector<RemoteFile> lacking;
    for (size_t index = 0; index < files.size(); ++index) {
      if (!found[index]) {
        cache_.remember_absent(commit_, files[index]);
      } else if (std::filesystem::exists(cache_.blob(found[index]->hash))) {
        cache_.link(commit_, files[index], found[index]->hash);
      } else {
        lacking.push_back(std::move(*found[index]));
      }
    }
    return lacking;
  }

  void expect_disk_space(const std::vector<RemoteFile>& files) const {
    if (files.empty()) return;
    uint64_t needed_bytes = 0;
    for (const RemoteFile& file : files) {
      std::error_code absent;
      const uint64_t part_bytes = std::filesystem::file_size(partial_path(cache_.blob(file.hash)), absent);
      const uint64_t held_bytes = absent ? 0 : part_bytes;
      needed_bytes += std::max(file.size_bytes.value_or(0), held_bytes) - held_bytes;
    }
    std::filesystem::create_directories(cache_.folder());
    const uint64_t free_bytes = std::filesystem::space(cache_.folder()).available;
    if (needed_bytes > free_bytes) {
      fail("{}: not enough disk space: it needs {} more, and {} has {} free; HF_HOME moves the cache", name_.repository,
           format_bytes(needed_bytes), hub_cache_folder().string(), format_bytes(free_bytes));
    }
  }

  void download(const std::vector<RemoteFile>& files) {
    constexpr uint64_t kWorthMentioningBytes = 32 << 20;
    expect_disk_space(files);
    for (const RemoteFile& file : files) {
      if (file.size_bytes >= kWorthMentioningBytes)
        log_info("Downloading {} of {} ({})", file.name, name_.repository, format_bytes(*file.size_bytes));
      download_file(hub_.http(), file, cache_.blob(file.hash), cache_.lock_file(file.hash));
      cache_.link(commit_, file.name, file.hash);
    }
  }

  HubName name_;
  CachedRepository cache_;
  HubClient hub_;
  std::string commit_;
  std::vector<std::string> shards_;
  std::vector<RemoteFile> lacking_shards_;
};

}  // namespace

bool is_whole_snapshot(const std::filesystem::path& snapshot) {
  const auto is_there = [&](const std::string& file) { return std::filesystem::exists(snapshot / file); };
  return std::ranges::all_of(kRequiredFiles, is_there) && std::ranges::all_of(weight_files(snapshot), is_there);
}

bool needs_download(const std::string& model) {
  std::error_code ignored;
  if (hub_is_offline() || model.ends_with(".gguf") || std::filesystem::exists(model, ignored)) return false;
  const std::optional<HubName> name = parse_hub_name(model);
  return name && !whole_cached_commit(*name);
}

ModelPreview preview_model(const std::string& name) { return Pull(expect_hub_name(name)).preview(name); }

std::filesystem::path pull_model(const std::string& name, const Vetting& vet) {
  if (hub_is_offline()) return find_or_pull_model(name);
  return Pull(expect_hub_name(name)).finish(name, vet);
}

std::filesystem::path find_or_pull_model(const std::string& name) {
  const HubName hub_name = expect_hub_name(name);
  const CachedRepository cache(hub_name.repository);
  const std::optional<std::string> commit = whole_cached_commit(hub_name);
  if (!commit) {
    if (hub_is_offline())
      fail("{}: no such folder, it is not in {}, and HF_HUB_OFFLINE is set", name, hub_cache_folder().string());
    return Pull(hub_name).finish(name, {});
  }
  // Another program may have fetched only the files that it needed. They are not worth waiting for a busy hub.
  const bool is_settled = std::ranges::all_of(kOptionalFiles, [&](const char* file) {
    return std::filesystem::exists(cache.snapshot(*commit) / file) || cache.is_known_absent(*commit, file);
  });
  try {
    if (!is_settled && !hub_is_offline()) Pull({hub_name.repository, *commit}, false).finish(name, {});
  } catch (const std::runtime_error& error) {
    log_info("Using the cached files as they are. {}", error.what());
  }
  return cache.snapshot(*commit);
}

}  // namespace lockstep
