#include "checkpoint/hub/hub_cache.h"

#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <fstream>
#include <set>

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

std::string hub_name_of_address(const std::string& text) {
  std::string_view rest = std::string_view(text).substr(0, text.find_first_of("?#"));
  const auto skip = [&](std::string_view start) {
    return rest.starts_with(start) && (rest.remove_prefix(start.size()), true);
  };
  const auto next_part = [&] {
    const std::string_view part = rest.substr(0, rest.find('/'));
    rest.remove_prefix(std::min(part.size() + 1, rest.size()));
    return std::string(part);
  };
  if (!skip("https://")) skip("http://");
  skip("www.");
  if (!skip("huggingface.co/") && !skip("hf.co/")) return text;
  std::string name = next_part();
  name += "/" + next_part();
  const bool has_revision = skip("tree/") || skip("blob/") || skip("resolve/");
  if (const std::string revision = has_revision ? next_part() : ""; !revision.empty() && revision != "main")
    name += "@" + revision;
  return parse_hub_name(name) ? name : text;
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

std::vector<std::filesystem::path> CachedRepository::files_of(const std::optional<std::string>& commit) const {
  namespace fs = std::filesystem;
  std::error_code absent;
  std::set<fs::path> own;
  std::set<fs::path> others;
  bool is_last = true;
  for (const auto& entry : fs::directory_iterator(folder_ / "snapshots", absent)) {
    const bool is_own = entry.path().filename() == commit;
    is_last = is_last && is_own;
    for (const auto& file : fs::recursive_directory_iterator(entry, absent)) {
      if (file.is_symlink()) (is_own ? own : others).insert(blob(fs::read_symlink(file).filename()));
    }
  }
  if (!commit || is_last) return {folder_};
  std::vector<fs::path> files = {snapshot(*commit), folder_ / ".no_exist" / *commit};
  for (const auto& name : fs::recursive_directory_iterator(folder_ / "refs", absent)) {
    if (name.is_regular_file() && trim_space(read_text(name)) == *commit) files.push_back(name);
  }
  std::ranges::set_difference(own, others, std::back_inserter(files));
  return files;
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
