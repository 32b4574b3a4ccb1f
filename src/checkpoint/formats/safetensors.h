#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/tensors.h"

namespace lockstep {

inline constexpr const char* kShardIndexFile = "model.safetensors.index.json";
inline constexpr const char* kSingleShardFile = "model.safetensors";

// The files that an index names, relative to its folder, each once.
std::vector<std::string> indexed_shards(const std::filesystem::path& index);

// Takes a shard's name, relative to the folder. Several threads call it at once.
using ShardMapper = std::function<Mapping(const std::string&)>;

// Maps the folder's shards and checks their headers. No weight is read. With `stand_ins` the shards need not be there.
TensorStore open_safetensors(const std::filesystem::path& folder, const ShardMapper& stand_ins = {});
// All that these files hold, whatever an index says.
TensorStore open_safetensors(const std::filesystem::path& folder, const std::vector<std::string>& names,
                             const ShardMapper& stand_ins);
std::vector<std::string> safetensors_files(const std::filesystem::path& folder);
TensorStore open_safetensors_file(const std::filesystem::path& file);

}  // namespace lockstep
