// Brings a model from the hub, unless its headers already show that it would be refused.
#pragma once

#include <filesystem>
#include <string>

#include "checkpoint/gguf/catalog.h"
#include "cli/flags.h"
#include "ops/backend.h"

namespace lockstep {

// Brings a hub model up to date, and returns its folder or its GGUF file. It need not fit this machine.
std::filesystem::path pull_checked(const std::string& name);

// These two do nothing for a folder, a file, a synthetic model or one that is cached.
void fetch_checked(const std::string& model);
// Also refuses a model that does not fit `backend` with those flags.
void fetch_fitting(const ServeFlags& flags, const Backend& backend);

// Prints a repository's GGUF models, with which of them fit, and throws an Error that asks for one.
[[noreturn]] void offer_choice(const GgufChoiceNeeded& needed, const ServeFlags& flags, const Backend& backend);

}  // namespace lockstep
