// What is checked of a folder before it changes anything.
#pragma once

#include <filesystem>
#include <string>

#include "checkpoint/checkpoint.h"
#include "models/model.h"
#include "server/service.h"

namespace lockstep {

// `path`, which may be relative to `root`, with its links resolved. Throws an ApiError unless it is a folder, and it
// and all that it holds lie under `root`.
std::filesystem::path folder_under(const std::filesystem::path& root, const std::string& path);

// Both throw an Error that names the first difference which would need a restart.
void expect_same_shapes(const ModelSurvey& loaded, const ModelSurvey& update, int context);
void expect_same_settings(const Service& service, const Checkpoint& loaded, const Checkpoint& update);

}  // namespace lockstep
