// For every socket that the program opens.
#pragma once

#include <sys/socket.h>

#include <cerrno>
#include <string>
#include <system_error>

namespace lockstep {

inline std::string last_system_error() { return std::generic_category().message(errno); }

inline void turn_on(int socket, int level, int option) {
  const int on = 1;
  setsockopt(socket, level, option, &on, sizeof on);
}

}  // namespace lockstep
