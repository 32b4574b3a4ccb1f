// `lockstep models` and `lockstep rm`: the hub's cache.
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <iostream>

#include "base/log.h"
#include "base/progress.h"
#include "checkpoint/hub/hub.h"
#include "checkpoint/hub/hub_cache.h"
#include "cli/command.h"
#include "server/json/json_writer.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

enum class Links { kFollowed, kLeftOut };

uint64_t bytes_under(const std::filesystem::path& path, Links links) {
  std::error_code absent;
  if (links == Links::kLeftOut && std::filesystem::is_symlink(path, absent)) return 0;
  uint64_t total = std::filesystem::is_regular_file(path, absent) ? std::filesystem::file_size(path) : 0;
  for (const auto& file : std::filesystem::recursive_directory_iterator(path, absent)) {
    if (file.is_regular_file() && (links == Links::kFollowed || !file.is_symlink())) total += file.file_size();
  }
  return total;
}

class ModelsCommand : public Command {
 public:
  void declare(Options& options) override {
    options.flag("--json", json_, "Print one JSON list");
    options.example("lockstep models");
  }

  int run() override {
    const std::vector<CachedModel> models = cached_models();
    if (models.empty() && !json_)
      log_info("No models in {}. `lockstep pull OWNER/NAME` downloads one.", hub_cache_folder().string());
    Json list = Json::list();
    for (const CachedModel& model : models) {
      const bool is_gguf = !model.gguf_files.empty();
      uint64_t size_bytes = is_gguf ? 0 : bytes_under(model.snapshot, Links::kFollowed);
      bool is_whole = is_gguf || is_whole_snapshot(model.snapshot);
      for (const std::string& file : model.gguf_files) {
        size_bytes += bytes_under(model.snapshot / file, Links::kFollowed);
        is_whole = is_whole && std::filesystem::exists(model.snapshot / file);
      }
      const std::filesystem::path path = is_gguf ? model.snapshot / model.gguf_files.front() : model.snapshot;
      list.push(Json::object({{"name", valid_utf8(model.name)},
                              {"path", valid_utf8(path.string())},
                              {"bytes", size_bytes},
                              {"whole", is_whole}}));
      if (!json_)
        fmt::print("{:>10}  {}{}\n", format_bytes(size_bytes), model.name, is_whole ? "" : "  (files missing)");
    }
    if (json_) fmt::print("{}\n", list.text());
    return 0;
  }

 private:
  bool json_ = false;
};

class RemoveCommand : public Command {
 public:
  void declare(Options& options) override {
    options.model(model_, "OWNER/NAME for all of it, OWNER/NAME@REVISION, or OWNER/NAME:CHOICE for a GGUF file");
    options.flag("--yes", yes_, "Do not ask");
    options.example("lockstep rm Qwen/Qwen3.5-0.8B");
  }

  int run() override {
    const std::optional<HubName> name = parse_hub_name(model_);
    if (!name)
      fail("{} is not a hub name (OWNER/NAME): only the hub's cache is freed, never a folder of yours", model_);
    const CachedRepository repository(name->repository);
    const bool is_all = model_.find_first_of("@:") == std::string::npos;
    const std::optional<std::string> commit = is_all ? std::nullopt : repository.commit_of(name->revision);
    std::vector<std::filesystem::path> files;
    if (std::filesystem::exists(is_all ? repository.folder() : repository.snapshot(commit.value_or("none"))))
      files = name->choice.empty() ? repository.files_of(commit) : chosen_files(repository, *name, commit.value_or(""));
    if (std::ranges::none_of(files, [](const auto& file) { return std::filesystem::exists(file); }))
      fail("{} is not in {}; `lockstep models` lists what is", model_, hub_cache_folder().string());

    uint64_t size_bytes = 0;
    for (const std::filesystem::path& file : files) size_bytes += bytes_under(file, Links::kLeftOut);
    if (!yes_ && !agrees(size_bytes))
      fail("nothing was removed{}", isatty(STDIN_FILENO) != 0 ? "" : "; --yes does not ask");
    for (const std::filesystem::path& file : files) std::filesystem::remove_all(file);
    fmt::print("Freed {}\n", format_bytes(size_bytes));
    return 0;
  }

 private:
  static std::vector<std::filesystem::path> chosen_files(const CachedRepository& repository, const HubName& name,
                                                         const std::string& commit) {
    const GgufCatalog catalog(listed_weight_files(repository.snapshot(commit)));
    return repository.files_of(commit, catalog.choose(name.choice, name.repository, "Choose among").files);
  }

  [[nodiscard]] bool agrees(uint64_t size_bytes) const {
    fmt::print(stderr, "Remove {} ({}) from {}, which other programs share? [y/N] ", model_, format_bytes(size_bytes),
               hub_cache_folder().string());
    std::string answer;
    if (!std::getline(std::cin, answer) || isatty(STDIN_FILENO) == 0) fmt::print(stderr, "\n");
    const std::string_view word = trim(answer);
    return word == "y" || word == "Y" || word == "yes";
  }

  std::string model_;
  bool yes_ = false;
};

const CommandEntry kModelsEntry("models", "List the models in the Hugging Face cache", make_command<ModelsCommand>);
const CommandEntry kRemoveEntry("rm", "Remove a model from the Hugging Face cache", make_command<RemoveCommand>);

}  // namespace
}  // namespace lockstep
