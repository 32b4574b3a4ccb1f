#pragma once

#include <fmt/core.h>

#include <string_view>
#include <utility>

namespace lockstep {

// Writes one line to standard error. Control characters are escaped, so quoted text cannot forge a line.
void log_line(std::string_view text);

template <typename... Args>
void log_info(fmt::format_string<Args...> format, Args&&... args) {
  log_line(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace lockstep
