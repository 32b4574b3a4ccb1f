// The Hugging Face cache, laid out as huggingface_hub lays it out, so that each can use the other's downloads.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/gguf/catalog.h"
#include "checkpoint/hub/hub_settings.h"

namespace lockstep {

struct HubName {
  std::string repository;  // OWNER/NAME
  std::string revision;    // "main" unless given
  std::string choice;      // of a GGUF file; may be empty
};

// Nothing unless `text` has the form OWNER/NAME[@REVISION][:CHOICE]. The last two may change places.
std::optional<HubName> parse_hub_name(std::string_view text);

// That form of an address as a browser shows it. Any other text comes back as it is.
std::string hub_name_of_address(const std::string& text);

bool is_hexadecimal(std::string_view text, size_t digits);
inline constexpr size_t kSha1Digits = 40;
inline constexpr size_t kSha256Digits = 64;

// One repository's part of the cache.
class CachedRepository {
 public:
  explicit CachedRepository(const std::string& repository);

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  [[nodiscard]] std::filesystem::path snapshot(const std::string& commit) const {
    return folder_ / "snapshots" / commit;
  }
  [[nodiscard]] std::filesystem::path blob(const std::string& hash) const { return folder_ / "blobs" / hash; }
  [[nodiscard]] std::filesystem::path lock_file(const std::string& hash) const;

  // The commit that a branch or tag last stood for.
  [[nodiscard]] std::optional<std::string> commit_of(const std::string& revision) const;
  void remember_commit(const std::string& revision, const std::string& commit) const;

  [[nodiscard]] bool is_known_absent(const std::string& commit, const std::string& file) const;
  void remember_absent(const std::string& commit, const std::string& file) const;
  void remember_weight_files(const std::string& commit, const FileSizes& files) const;
  void link(const std::string& commit, const std::string& file, const std::string& hash) const;
  // What goes with that snapshot: itself, the names that stand for it, and the blobs that no other snapshot has. With
  // no commit, or for the last snapshot, the whole folder.
  [[nodiscard]] std::vector<std::filesystem::path> files_of(const std::optional<std::string>& commit) const;
  // The same for some of a snapshot's files.
  [[nodiscard]] std::vector<std::filesystem::path> files_of(const std::string& commit,
                                                            const std::vector<std::string>& names) const;

 private:
  std::filesystem::path folder_;
};

// Its commit's GGUF and safetensors files, if the hub has listed them. Else the GGUF files that are here.
FileSizes listed_weight_files(const std::filesystem::path& snapshot);

struct CachedModel {
  std::string name;  // as `serve` takes it
  std::filesystem::path snapshot;
  std::vector<std::string> gguf_files;  // a GGUF model's parts, of which some may be missing
};

// Every snapshot in the cache that has a config.json, and every GGUF model, by name.
std::vector<CachedModel> cached_models();

}  // namespace lockstep
