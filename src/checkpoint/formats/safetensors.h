#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/tensors.h"

namespace lockstep {

inline constexpr const char* kShardIndexFile = "model.safetensors.index.json";
inline constexpr const char* kSingleShardFile = "model.safetensors";

// The files that an index names, relative to its folder, each once.
std::vector<std::string> indexed_shards(const std::filesystem::path& index);

// Maps the folder's shards and checks their headers. No weight is read.
TensorStore open_safetensors(const std::filesystem::path& folder);

}  // namespace lockstep
