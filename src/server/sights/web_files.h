#pragma once

#include <functional>
#include <span>
#include <string>

namespace lockstep {

inline constexpr const char* kMediaHostsFlag = "--media-hosts";

// Each of `hosts` is a name, for the usual ports, or NAME:PORT. Every redirect is held to them too. Throws an Error
// that goes on from "it". `check` is called meanwhile, and may throw.
std::string fetch_from_hosts(std::string url, std::span<const std::string> hosts, const std::function<void()>& check);

}  // namespace lockstep
