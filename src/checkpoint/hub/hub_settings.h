// What the environment says of the hub. Each variable means what it means to huggingface_hub.
#pragma once

#include <filesystem>
#include <string>

namespace lockstep {

bool hub_is_offline();
// With no slash at its end.
std::string hub_endpoint();
// Empty if there is none.
std::string hub_token();
std::filesystem::path hub_home();
std::filesystem::path hub_cache_folder();

}  // namespace lockstep
