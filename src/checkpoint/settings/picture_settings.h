#pragma once

#include <filesystem>
#include <string>

#include "checkpoint/config.h"
#include "media/sizes.h"

namespace lockstep {

inline constexpr int kUsualPictureRows = 4096;

// The files that say how images and videos are prepared, as one JSON object with those two members, or none.
std::string read_processor_files(const std::filesystem::path& folder);
// What the files leave out is as in the published checkpoints. Throws an Error for a setting that is not served.
SizeRules read_size_rules(const Config& processors, int most_rows);

}  // namespace lockstep
