// Opens a model in GGUF files as a checkpoint.
#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "checkpoint/contents.h"
#include "checkpoint/model_files.h"

namespace lockstep {

// `model` may be any part of a split file.
GgufFiles find_gguf_files(const std::filesystem::path& model);

using FileMapper = std::function<Mapping(const std::filesystem::path&)>;
CheckpointContents read_gguf(const GgufFiles& files, const GivenFiles& given, std::string name,
                             const FileMapper& map = map_file);

}  // namespace lockstep
