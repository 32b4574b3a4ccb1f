#include "checkpoint/hub/hub_cache.h"

#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <fstream>

#include "base/error.h"
#include "checkpoint/files.h"

namespace lockstep {
namespace {

constexpr std::string_view kRepositoryPrefix = "models--";

bool is_name_part(std::string_view part) {
  const auto is_allowed = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '-' || letter == '_' || letter == '.';
  };
  return !part.empty() && part.front() != '.' && part.find("--") == std::string_view::npos &&
         std::ranges::all_of(part, is_allowed);
}

// Another process sees the old file or the new one, never a part.
template <typename Make>
void replace_file(const std::filesystem::path& path, const Make& make) {
  std::filesystem::create_directories(path.parent_path());
  const std::filesystem::path temporary = fmt::format("{}.{}.new", path.string(), getpid());
  std::filesystem::remove(temporary);
  make(temporary);
  std::filesystem::rename(temporary, path);
}

void write_small_file(const std::filesystem::path& path, const std::string& contents) {
  replace_file(path, [&](const std::filesystem::path& temporary) {
    if (!(std::ofstream(temporary) << contents << std::flush)) fail("cannot write {}", path.string());
  });
}

}  // namespace

std::optional<HubName> parse_hub_name(std::string_view text) {
  const size_t at = text.find('@');
  const std::string_view repository = text.substr(0, at);
  const std::string_view revision = at == std::string_view::npos ? "main" : text.substr(at + 1);
  const size_t slash = repository.find('/');
  if (slash == std::string_view::npos || !is_name_part(repository.substr(0, slash)) ||
      !is_name_part(repository.substr(slash + 1)) || !stays_inside(revision)) {
    return std::nullopt;
  }
  return HubName{std::string(repository), std::string(revision)};
}

bool is_hexadecimal(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

CachedRepository::CachedRepository(const std::string& repository)
    : folder_(hub_cache_folder() /
              (std::string(kRepositoryPrefix) + std::string(repository).replace(repository.find('/'), 1, "--"))) {}

std::filesystem::path CachedRepository::lock_file(const std::string& hash) const {
  return folder_.parent_path() / ".locks" / folder_.filename() / (hash + ".lock");
}

std::optional<std::string> CachedRepository::commit_of(const std::string& revision) const {
  if (is_hexadecimal(revision, kSha1Digits)) return revision;
  const std::string commit(trim_space(read_text_if_present(folder_ / "refs" / revision).value_or("")));
  return is_hexadecimal(commit, kSha1Digits) ? std::optional(commit) : std::nullopt;
}

void CachedRepository::remember_commit(const std::string& revision, const std::string& commit) const {
  if (commit_of(revision) != commit) write_small_file(folder_ / "refs" / revision, commit);
}

bool CachedRepository::is_known_absent(const std::string& commit, const std::string& file) const {
  return std::filesystem::exists(folder_ / ".no_exist" / commit / file);
}

void CachedRepository::remember_absent(const std::string& commit, const std::string& file) const {
  write_small_file(folder_ / ".no_exist" / commit / file, "");
}

void CachedRepository::link(const std::string& commit, const std::string& file, const std::string& hash) const {
  const std::filesystem::path path = snapshot(commit) / file;
  replace_file(path, [&](const std::filesystem::path& temporary) {
    std::filesystem::create_symlink(blob(hash).lexically_relative(path.parent_path()), temporary);
  });
}

std::vector<CachedModel> cached_models() {
  std::vector<CachedModel> models;
  std::error_code absent;
  for (const auto& entry : std::filesystem::directory_iterator(hub_cache_folder(), absent)) {
    std::string name = entry.path().filename();
    const size_t dashes = name.find("--", kRepositoryPrefix.size());
    if (!name.starts_with(kRepositoryPrefix) || dashes == std::string::npos) continue;
    name = name.replace(dashes, 2, "/").substr(kRepositoryPrefix.size());
    const std::optional<std::string> main = CachedRepository(name).commit_of("main");
    for (const auto& snapshot : std::filesystem::directory_iterator(entry.path() / "snapshots", absent)) {
      const std::string commit = snapshot.path().filename();
      if (!std::filesystem::exists(snapshot.path() / "config.json", absent)) continue;
      models.push_back({commit == main ? name : fmt::format("{}@{}", name, commit), snapshot.path()});
    }
  }
  std::ranges::sort(models, {}, &CachedModel::name);
  return models;
}

}  // namespace lockstep
