#include "checkpoint/gguf/catalog.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <ranges>
#include <utility>

#include "base/progress.h"

namespace lockstep {
namespace {

constexpr std::string_view kGgufEnding = ".gguf";
constexpr std::string_view kSplitShape = "-00001-of-00002.gguf";

std::string lower_case(std::string_view text) {
  std::string lower(text);
  std::ranges::transform(lower, lower.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return lower;
}

// 0 unless it is named as a part of a split file.
int part_count(std::string_view name) {
  if (name.size() < kSplitShape.size()) return 0;
  const std::string_view end = name.substr(name.size() - kSplitShape.size());
  const auto alike = [](char own, char shape) {
    return std::isdigit(shape) != 0 ? own >= '0' && own <= '9' : own == shape;
  };
  int count = 0;
  if (std::ranges::equal(end, kSplitShape, alike)) std::from_chars(end.data() + 10, end.data() + 15, count);
  return count;
}

std::string base_name(const GgufEntry& entry) {
  return lower_case(std::filesystem::path(gguf_stem(entry.files.front())).filename().string());
}

bool is_separator(char letter) { return std::string_view("-._/").find(letter) != std::string_view::npos; }

// 0 if the choice does not mean it. Higher is better.
int closeness(const GgufEntry& entry, const std::string& choice) {
  if (std::ranges::any_of(entry.files, [&](const std::string& file) { return lower_case(file) == choice; })) return 4;
  const std::string stem = lower_case(gguf_stem(entry.files.front()));
  const std::string word(gguf_stem(choice));
  int best = 0;
  for (size_t at = stem.find(word); at != std::string::npos; at = stem.find(word, at + 1)) {
    const size_t end = at + word.size();
    if (at > 0 && !is_separator(stem[at - 1])) continue;
    // Q4_K_M is also the end of UD-Q4_K_M, which is another file.
    if (end == stem.size()) return stem.substr(0, at).ends_with("-ud-") ? 2 : 3;
    if (is_separator(stem[end]) && stem[end] != '_') best = 1;
  }
  return best;
}

void sort_best_first(std::vector<GgufEntry>& entries, std::initializer_list<const char*> liked) {
  for (const char* word : std::views::reverse(liked)) {
    std::ranges::stable_partition(
        entries, [&](const GgufEntry& entry) { return base_name(entry).find(word) != std::string::npos; });
  }
}

std::string list_of(const std::vector<GgufEntry>& models) {
  std::string text;
  for (const GgufEntry& model : models)
    text += fmt::format("{} {} ({})", text.empty() ? "" : ",", model.label, format_bytes(model.size_bytes));
  return text;
}

}  // namespace

GgufChoiceNeeded::GgufChoiceNeeded(const std::string& own_lead, std::vector<GgufEntry> own_models)
    : Error(own_lead + list_of(own_models)), lead(own_lead), models(std::move(own_models)) {}

bool is_gguf_name(std::string_view name) { return lower_case(name).ends_with(kGgufEnding); }

std::string_view gguf_stem(std::string_view name) {
  if (!is_gguf_name(name)) return name;
  return name.substr(0, name.size() - (part_count(name) > 0 ? kSplitShape : kGgufEnding).size());
}

std::vector<std::string> gguf_parts(const std::string& name) {
  const int count = part_count(name);
  std::vector<std::string> parts;
  for (int part = 1; part <= count; ++part)
    parts.push_back(fmt::format("{}-{:05}-of-{:05}.gguf", gguf_stem(name), part, count));
  return count > 0 ? parts : std::vector{name};
}

GgufCatalog::GgufCatalog(const FileSizes& files) {
  constexpr int kMostParts = 1024;
  std::string last_stem;
  for (const auto& [name, size_bytes] : files) {
    if (!is_gguf_name(name) || part_count(name) > kMostParts) continue;
    const std::string stem = fmt::format("{} {}", gguf_stem(name), part_count(name));
    if (std::exchange(last_stem, stem) == stem) continue;
    GgufEntry entry{.label = name, .files = gguf_parts(name)};
    for (const std::string& part : entry.files) entry.size_bytes += files.contains(part) ? files.at(part) : 0;
    const std::string base = base_name(entry);
    if (base.starts_with("imatrix") || base.ends_with(".imatrix") || base.starts_with(".")) continue;
    (base.find("mmproj") != std::string::npos ? towers : base.starts_with("mtp-") ? heads : models).push_back(entry);
  }
  std::ranges::stable_sort(models, {}, &GgufEntry::size_bytes);
  sort_best_first(heads, {"q8_0", "shared"});
  sort_best_first(towers, {"bf16", "f16", "f32"});
  for (GgufEntry& model : models) {
    const std::string_view stem = gguf_stem(model.files.front());
    for (size_t at = stem.size(); at-- > 0;) {
      const bool starts_word = at == 0 || (is_separator(stem[at - 1]) && stem[at - 1] != '_');
      if (!starts_word || lower_case(stem.substr(0, at)).ends_with("-ud-")) continue;
      if (matching(stem.substr(at)) != std::vector<const GgufEntry*>{&model}) continue;
      model.label = stem.substr(at);
      break;
    }
  }
}

std::vector<const GgufEntry*> GgufCatalog::matching(std::string_view choice) const {
  const std::string lower = lower_case(choice);
  std::vector<const GgufEntry*> found;
  int best = 1;
  for (const GgufEntry& model : models) {
    const int own = choice.empty() ? 1 : closeness(model, lower);
    if (own > best) found.clear();
    if (own >= best) found.push_back(&model);
    best = std::max(best, own);
  }
  return found;
}

const GgufEntry& GgufCatalog::choose(std::string_view choice, std::string_view place, std::string_view how) const {
  if (models.empty()) fail("{} has no GGUF file of a model", place);
  const std::vector<const GgufEntry*> found = matching(choice);
  if (found.size() == 1) return *found.front();
  const std::string what = choice.empty()  ? "several models"
                           : found.empty() ? fmt::format("no {}", choice)
                                           : fmt::format("several that {} may mean", choice);
  throw GgufChoiceNeeded(fmt::format("{} has {}. {}:", place, what, how), models);
}

FileSizes list_gguf_files(const std::filesystem::path& folder) {
  namespace fs = std::filesystem;
  FileSizes files;
  std::error_code unreadable;
  const auto add = [&](const fs::directory_entry& entry) {
    if (is_gguf_name(entry.path().string()) && entry.is_regular_file(unreadable))
      files[entry.path().lexically_relative(folder).string()] = entry.file_size(unreadable);
  };
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, unreadable)) {
    add(entry);
    for (const fs::directory_entry& inner : fs::directory_iterator(entry.path(), unreadable)) add(inner);
  }
  return files;
}

}  // namespace lockstep
