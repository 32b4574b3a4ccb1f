#include "checkpoint/hub/hub.h"

#include <algorithm>
#include <array>
#include <cstring>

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
  if (!name) fail("{}: expected a hub name, OWNER/NAME[@REVISION][:CHOICE]", text);
  return std::move(*name);
}

std::vector<std::string> weight_files(const std::filesystem::path& snapshot) {
  if (!std::filesystem::exists(snapshot / kShardIndexFile)) return {kSingleShardFile};
  return indexed_shards(snapshot / kShardIndexFile);
}

std::vector<std::string> pack_files(const FileSizes& listed) {
  std::vector<std::string> names;
  for (const auto& [name, size_bytes] : listed) {
    if (name.ends_with(".safetensors") && name.find('/') == std::string::npos) names.push_back(name);
  }
  return names;
}

// A model, with the best MTP head and the best tower that its repository has.
struct GgufChoice {
  GgufChoice(const GgufCatalog& catalog, const GgufEntry& model, const std::filesystem::path& snapshot)
      : files{.model = snapshot / model.files.front(), .is_repository = true}, names(model.files) {
    for (const auto& [entries, paths] : {std::pair(&catalog.heads, &files.heads), {&catalog.towers, &files.towers}}) {
      if (entries->empty()) continue;
      const std::vector<std::string>& parts = entries->front().files;
      paths->push_back(snapshot / parts.front());
      names.insert(names.end(), parts.begin(), parts.end());
    }
  }

  GgufFiles files;
  std::vector<std::string> names;
};

std::optional<HubModel> whole_cached_model(const HubName& name) {
  const CachedRepository cache(name.repository);
  const std::optional<std::string> commit = cache.commit_of(name.revision);
  if (!commit) return std::nullopt;
  const std::filesystem::path snapshot = cache.snapshot(*commit);
  if (name.choice.empty() && is_whole_snapshot(snapshot)) return HubModel{snapshot};
  // With no choice, a repository that has both kinds means its safetensors.
  if (name.choice.empty() && !cache.is_known_absent(*commit, kSingleShardFile) && !hub_is_offline())
    return std::nullopt;
  const GgufCatalog catalog(listed_weight_files(snapshot));
  const std::vector<const GgufEntry*> models = catalog.matching(name.choice);
  if (models.size() != 1) return std::nullopt;
  const GgufChoice choice(catalog, *models.front(), snapshot);
  const auto is_there = [&](const std::string& file) { return std::filesystem::exists(snapshot / file); };
  return std::ranges::all_of(choice.names, is_there) ? std::optional(HubModel{snapshot, choice.files}) : std::nullopt;
}

// One revision's way from the hub into the cache.
class Pull {
 public:
  // Fetches the small files, so that what is missing shows before the long wait.
  explicit Pull(const HubName& name, bool retries = true)
      : name_(name), cache_(name.repository), hub_(name.repository, retries) {
    try {
      commit_ = hub_.resolve(name.revision);
      if (name.choice.empty()) find_safetensors();
    } catch (const MissingHubFile& missing) {
      if (name.choice.empty()) find_gguf_in_place_of(missing);
    }
    if (!name.choice.empty()) find_gguf(hub_.list(name.revision));
  }

  ModelPreview preview(const std::string& name) {
    ModelPreview preview{name, {snapshot(), gguf_}};
    std::vector<Mapping> headers(lacking_shards_.size());
    hub_.for_each(headers.size(), [&](HubClient& client, size_t index) {
      headers[index] = fetch_shard_header(client.http(), lacking_shards_[index]);
    });
    for (size_t index = 0; index < headers.size(); ++index)
      preview.shards[snapshot() / lacking_shards_[index].name] = headers[index];
    for (const std::string& shard : shards_) {
      if (!preview.shards.contains(snapshot() / shard))
        preview.shards[snapshot() / shard] = map_file(snapshot() / shard);
    }
    return preview;
  }

  HubModel finish(const std::string& name, const Vetting& vet) {
    expect_disk_space(lacking_shards_);
    if (vet && !lacking_shards_.empty()) vet(preview(name));
    download(lacking_shards_);
    // Last, so that a pull that breaks off leaves the older snapshot in use.
    cache_.remember_commit(name_.revision, commit_);
    return {snapshot(), gguf_};
  }

 private:
  [[nodiscard]] std::filesystem::path snapshot() const { return cache_.snapshot(commit_); }

  void find_safetensors() {
    for (const char* file : kRequiredFiles) download(find_lacking({file}, true));
    const Config config(read_text(snapshot() / "config.json"), "config.json");
    refuse_unserved_formats(config);
    for (const char* file : kOptionalFiles) download(find_lacking({file}, false));
    if (is_exl3(config)) {
      const FileSizes listed = hub_.list(commit_).weight_files;
      cache_.remember_weight_files(commit_, listed);
      shards_ = pack_files(listed);
    }
    if (shards_.empty()) {
      download(find_lacking({kShardIndexFile}, false));
      shards_ = weight_files(snapshot());
    }
    lacking_shards_ = find_lacking(shards_, true);
  }

  void find_gguf(const HubListing& listing) {
    commit_ = listing.commit;
    const GgufCatalog catalog(listing.weight_files);
    const std::string how = fmt::format("Choose with {}:CHOICE", name_.repository);
    GgufChoice choice(catalog, catalog.choose(name_.choice, name_.repository, how), snapshot());
    cache_.remember_weight_files(commit_, listing.weight_files);
    gguf_ = std::move(choice.files);
    shards_ = std::move(choice.names);
    lacking_shards_ = find_lacking(shards_, true);
  }

  void find_gguf_in_place_of(const MissingHubFile& missing) {
    HubListing listing;
    try {
      listing = hub_.list(name_.revision);
    } catch (const Error& error) {
      fail("{}. Looking for GGUF files: {}", missing.what(), error.what());
    }
    if (listing.weight_files.empty() && strcasestr(name_.repository.c_str(), "exl3") != nullptr)
      fail("{} at {} has no weights. An EXL3 pack is a branch: name it as {}@BRANCH", name_.repository, name_.revision,
           name_.repository);
    if (GgufCatalog(listing.weight_files).models.empty()) throw Error(missing.what());
    find_gguf(listing);
    find_lacking({kSingleShardFile}, false);
  }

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
  std::optional<GgufFiles> gguf_;
  std::vector<std::string> shards_;
  std::vector<RemoteFile> lacking_shards_;
};

}  // namespace

bool is_whole_snapshot(const std::filesystem::path& snapshot) {
  const auto is_there = [&](const std::string& file) { return std::filesystem::exists(snapshot / file); };
  if (!std::ranges::all_of(kRequiredFiles, is_there)) return false;
  const std::vector<std::string> listed = pack_files(listed_weight_files(snapshot));
  const bool is_pack = !listed.empty() && is_exl3(Config(read_text(snapshot / "config.json"), "config.json"));
  return std::ranges::all_of(is_pack ? listed : weight_files(snapshot), is_there);
}

bool needs_download(const std::string& model) {
  std::error_code ignored;
  if (hub_is_offline() || std::filesystem::exists(model, ignored)) return false;
  const std::optional<HubName> name = parse_hub_name(model);
  return name && !whole_cached_model(*name);
}

ModelPreview preview_model(const std::string& name) { return Pull(expect_hub_name(name)).preview(name); }

HubModel pull_model(const std::string& name, const Vetting& vet) {
  if (hub_is_offline()) return find_or_pull_model(name);
  return Pull(expect_hub_name(name)).finish(name, vet);
}

HubModel find_or_pull_model(const std::string& name) {
  const HubName hub_name = expect_hub_name(name);
  const CachedRepository cache(hub_name.repository);
  const std::optional<HubModel> cached = whole_cached_model(hub_name);
  if (!cached) {
    if (hub_is_offline())
      fail("{}: no such folder, it is not in {}, and HF_HUB_OFFLINE is set", name, hub_cache_folder().string());
    return Pull(hub_name).finish(name, {});
  }
  if (cached->gguf) return *cached;
  const std::string commit = cached->snapshot.filename();
  // Another program may have fetched only the files that it needed. They are not worth waiting for a busy hub.
  const bool is_settled = std::ranges::all_of(kOptionalFiles, [&](const char* file) {
    return std::filesystem::exists(cached->snapshot / file) || cache.is_known_absent(commit, file);
  });
  try {
    if (!is_settled && !hub_is_offline()) Pull({hub_name.repository, commit}, false).finish(name, {});
  } catch (const std::runtime_error& error) {
    log_info("Using the cached files as they are. {}", error.what());
  }
  return *cached;
}

}  // namespace lockstep
