// Models from the Hugging Face hub. Names are OWNER/NAME[@REVISION][:CHOICE].
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "checkpoint/files.h"
#include "checkpoint/model_files.h"

namespace lockstep {

// A model in the cache.
struct HubModel {
  std::filesystem::path snapshot;
  std::optional<GgufFiles> gguf;
};

// All of a model but its weights.
struct ModelPreview {
  std::string name;
  HubModel model;
  std::map<std::filesystem::path, Mapping> shards;  // a shard's header, and then zeros up to its size
};

// Whether it has the config, the tokenizer and every shard.
bool is_whole_snapshot(const std::filesystem::path& snapshot);

// Whether `model`, as a user gives it, is a hub name that opening would download.
bool needs_download(const std::string& model);

// Fetches the small files, and the shards' headers.
ModelPreview preview_model(const std::string& name);

// Asks the hub what the revision stands for now, and downloads what the cache lacks of it. If that includes weights,
// `vet` sees a preview first, and stops the download by throwing.
using Vetting = std::function<void(const ModelPreview&)>;
HubModel pull_model(const std::string& name, const Vetting& vet);

// Takes the cached snapshot if it is whole, so that a restart never changes the weights. Else it pulls.
HubModel find_or_pull_model(const std::string& name);

}  // namespace lockstep
