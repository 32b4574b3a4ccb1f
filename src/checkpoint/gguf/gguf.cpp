#include "checkpoint/gguf/gguf.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/log.h"
#include "checkpoint/gguf/catalog.h"
#include "checkpoint/gguf/settings.h"
#include "checkpoint/gguf/translation.h"

namespace lockstep {
namespace {

// A file with all its parts.
struct WholeGguf {
  WholeGguf(const std::filesystem::path& path, const FileMapper& map) {
    const std::vector<std::string> names = gguf_parts(path.string());
    std::vector<TensorStore::Group> groups;
    int64_t count = 0;
    for (const std::string& name : names) {
      const GgufFile& part = parts.emplace_back(map(name), name);
      if (const auto number = std::ssize(parts) - 1; part.integer("split.no", 0) != number)
        part.refuse("split.no", fmt::format("{}, with the parts named NAME-00001-of-0000N.gguf", number));
      if (std::max<int64_t>(parts.front().integer("split.count", 1), 1) != std::ssize(names))
        part.refuse("split.count", fmt::format("{}, with the parts named NAME-00001-of-0000N.gguf", names.size()));
      groups.push_back(part.tensors());
      count += std::ssize(part.tensors());
      memory.push_back(part.memory());
    }
    if (keys().integer("split.tensors.count", count) != count)
      keys().refuse("split.tensors.count", fmt::format("the {} that the parts hold", count));
    tensors = TensorStore(std::move(groups));
  }

  [[nodiscard]] const GgufFile& keys() const { return parts.front(); }

  std::vector<GgufFile> parts;
  std::vector<Mapping> memory;
  TensorStore tensors;
};

bool holds_head(const WholeGguf& file) {
  return file.tensors.has_prefix(fmt::format("blk.{}.nextn.", gguf_trunk_layers(file.keys())));
}

void expect_head_of(const GgufFile& model, const WholeGguf& head) {
  const auto refuse = [&](std::string_view key) {
    fail("{} is not this model's MTP head: its {} differs", head.keys().name(), key);
  };
  const std::string architecture = gguf_architecture(model);
  if (head.keys().text("general.architecture", "") != architecture) refuse("general.architecture");
  for (const char* name : {"embedding_length", "attention.head_count", "attention.head_count_kv", "expert_count",
                           "feed_forward_length", "expert_feed_forward_length"}) {
    const std::string key = fmt::format("{}.{}", architecture, name);
    if (head.keys().integer(key, 0) != model.integer(key, 0)) refuse(key);
  }
  if (!holds_head(head)) fail("{} holds no MTP head", head.keys().name());
}

// A folder may hold many models, and another's tower would give wrong replies.
void expect_tower_of(const GgufFile& model, const GgufFile& tower) {
  const auto letters = [](std::string_view name) {
    std::string kept;
    for (const unsigned char letter : name) {
      if (std::isalnum(letter) != 0) kept += static_cast<char>(std::tolower(letter));
    }
    return kept;
  };
  const std::string name = letters(model.text("general.name", ""));
  if (!name.empty() && name == letters(tower.text("general.name", "")) &&
      tower.integer("clip.vision.projection_dim", 0) == model.integer(gguf_architecture(model) + ".embedding_length")) {
    return;
  }
  fail("{} does not have this model's general.name and width. If it is its tower, give it with --mmproj", tower.name());
}

template <typename Check>
std::optional<WholeGguf> first_suiting(const std::vector<std::filesystem::path>& paths, const FileMapper& map,
                                       const Check& check) {
  for (const std::filesystem::path& path : paths) {
    try {
      WholeGguf file(path, map);
      check(file);
      return file;
    } catch (const Error& error) {
      log_info("Passing over a file: {}", error.what());
    }
  }
  return std::nullopt;
}

void add_gguf_head(WholeGguf& model, const GgufFiles& files, const GivenFiles& given, const Config& config,
                   const FileMapper& map, CheckpointContents& contents) {
  const auto check = [&](const WholeGguf& head) { expect_head_of(model.keys(), head); };
  std::optional<WholeGguf> apart;
  if (!given.head.empty()) {
    check(apart.emplace(given.head, map));
  } else if (!holds_head(model)) {
    apart = first_suiting(files.heads, map, check);
  }
  WholeGguf& head = apart ? *apart : model;
  if (holds_head(head)) translate_gguf_head(gguf_trunk_layers(head.keys()), config, head.tensors, contents.tensors);
  if (apart) contents.head_memory = apart->memory;
}

void add_gguf_tower(const GgufFile& model, const GgufFiles& files, const GivenFiles& given, nlohmann::json& config,
                    const FileMapper& map, CheckpointContents& contents) {
  std::optional<WholeGguf> tower;
  if (given.tower.empty() && !files.is_repository) {
    tower = first_suiting(files.towers, map, [&](const WholeGguf& own) { expect_tower_of(model, own.keys()); });
  } else if (!given.tower.empty() || !files.towers.empty()) {
    tower.emplace(given.tower.empty() ? files.towers.front() : given.tower, map);
  }
  if (!tower) return;
  config["vision_config"] = translate_gguf_tower(tower->keys(), tower->tensors, contents.tensors);
  contents.tower_memory = tower->memory;
}

}  // namespace

GgufFiles find_gguf_files(const std::filesystem::path& model) {
  std::filesystem::path folder = std::filesystem::absolute(model).lexically_normal().parent_path();
  // Repositories often have a folder for each quantization.
  if (model.filename().string().find("-" + folder.filename().string()) != std::string::npos)
    folder = folder.parent_path();
  const GgufCatalog catalog(list_gguf_files(folder));
  GgufFiles files{.model = model};
  for (const GgufEntry& head : catalog.heads) files.heads.push_back(folder / head.files.front());
  for (const GgufEntry& tower : catalog.towers) files.towers.push_back(folder / tower.files.front());
  return files;
}

CheckpointContents read_gguf(const GgufFiles& files, const GivenFiles& given, std::string name, const FileMapper& map) {
  WholeGguf model(files.model, map);
  const std::string architecture = gguf_architecture(model.keys());
  if (holds_head(model) && !model.tensors.has_prefix("blk.0."))
    fail("{} is an MTP head: name the model's file, and give this one with --draft-model", model.keys().name());
  CheckpointContents contents{.name = std::move(name), .config_name = model.keys().name(), .is_gguf = true};
  nlohmann::json whole = read_gguf_config(model.keys(), model.tensors);
  const Config config(whole.dump(), contents.config_name);
  read_gguf_text(model.keys(), contents);
  translate_gguf_trunk(model.keys(), config, model.tensors, contents.tensors);
  for (const Mapping& memory : model.memory) contents.tensors.keep(memory);
  if (architecture != "llama" && architecture != "qwen3") {
    add_gguf_head(model, files, given, config, map, contents);
    try {
      if (given.sees) add_gguf_tower(model.keys(), files, given, whole, map, contents);
    } catch (const Error& error) {
      fail("{}. To serve text alone, give --no-vision", error.what());
    }
  } else if (!given.head.empty() || !given.tower.empty()) {
    fail("{} is of the architecture {}, which has no MTP head and no tower", model.keys().name(), architecture);
  }
  contents.config = whole.dump();
  return contents;
}

}  // namespace lockstep
