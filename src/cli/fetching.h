// Brings a model from the hub, unless its headers already show that it would be refused.
#pragma once

#include <filesystem>
#include <string>

#include "engine/engine.h"
#include "ops/backend.h"

namespace lockstep {

// Brings a hub model up to date. It need not fit this machine.
std::filesystem::path pull_checked(const std::string& name);

// These two do nothing for a folder, a synthetic model or one that is cached.
void fetch_checked(const std::string& model);
// Also refuses a model that does not fit `backend` with `options`.
void fetch_fitting(const std::string& model, const Backend& backend, const EngineOptions& options);

}  // namespace lockstep
