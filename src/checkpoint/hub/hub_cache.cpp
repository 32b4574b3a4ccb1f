#include "checkpoint/hub/hub_cache.h"

#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <fstream>
#include <set>
#include <sstream>

#include "base/error.h"
#include "checkpoint/files.h"

namespace lockstep {
namespace {

constexpr std::string_view kRepositoryPrefix = "models--";
constexpr const char* kListings = ".weight_files";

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
  const auto after = [&](char mark, char other) -> std::optional<std::string_view> {
    const size_t at = text.find(mark);
    if (at == std::string_view::npos) return std::nullopt;
    return text.substr(at + 1, text.find(other, at) - at - 1);
  };
  const std::string_view repository = text.substr(0, text.find_first_of("@:"));
  const std::string_view revision = after('@', ':').value_or("main");
  const std::optional<std::string_view> choice = after(':', '@');
  const size_t slash = repository.find('/');
  if (slash == std::string_view::npos || !is_name_part(repository.substr(0, slash)) ||
      !is_name_part(repository.substr(slash + 1)) || !stays_inside(revision) ||
      (choice ? !stays_inside(*choice) : is_gguf_name(text))) {
    return std::nullopt;
  }
  return HubName{std::string(repository), std::string(revision), std::string(choice.value_or(""))};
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
  if (has_revision && is_gguf_name(rest)) name += ":" + std::string(rest);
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

FileSizes listed_weight_files(const std::filesystem::path& snapshot) {
  const auto listing = read_text_if_present(snapshot.parent_path().parent_path() / kListings / snapshot.filename());
  if (!listing) return list_gguf_files(snapshot);
  FileSizes files;
  std::istringstream lines(*listing);
  uint64_t size_bytes = 0;
  for (std::string name; lines >> size_bytes && std::getline(lines.ignore(), name);) {
    if (stays_inside(name)) files[name] = size_bytes;
  }
  return files;
}

void CachedRepository::remember_weight_files(const std::string& commit, const FileSizes& files) const {
  std::string listing;
  for (const auto& [name, size_bytes] : files) listing += fmt::format("{} {}\n", size_bytes, name);
  write_small_file(folder_ / kListings / commit, listing);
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
  std::vector<fs::path> files = {snapshot(*commit), folder_ / ".no_exist" / *commit, folder_ / kListings / *commit};
  for (const auto& name : fs::recursive_directory_iterator(folder_ / "refs", absent)) {
    if (name.is_regular_file() && trim_space(read_text(name)) == *commit) files.push_back(name);
  }
  std::ranges::set_difference(own, others, std::back_inserter(files));
  return files;
}

std::vector<std::filesystem::path> CachedRepository::files_of(const std::string& commit,
                                                              const std::vector<std::string>& names) const {
  namespace fs = std::filesystem;
  std::set<fs::path> links;
  for (const std::string& name : names) links.insert(snapshot(commit) / name);
  std::set<fs::path> own;
  std::set<fs::path> others;
  for (const auto& file : fs::recursive_directory_iterator(folder_ / "snapshots")) {
    if (file.is_symlink()) (links.contains(file) ? own : others).insert(blob(fs::read_symlink(file).filename()));
  }
  std::vector<fs::path> files(links.begin(), links.end());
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
      const std::string whole = commit == main ? name : fmt::format("{}@{}", name, commit);
      const auto is_here = [&](const std::string& file) {
        return std::filesystem::exists(snapshot.path() / file, absent);
      };
      const GgufCatalog catalog(listed_weight_files(snapshot.path()));
      for (const GgufEntry& model : catalog.models) {
        if (std::ranges::any_of(model.files, is_here))
          models.push_back({fmt::format("{}:{}", whole, model.label), snapshot.path(), model.files});
      }
      if (is_here("config.json") && (catalog.models.empty() || is_here("tokenizer.json")))
        models.push_back({whole, snapshot.path()});
    }
  }
  std::ranges::sort(models, {}, &CachedModel::name);
  return models;
}

}  // namespace lockstep
