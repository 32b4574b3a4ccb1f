// Launch choices that are being measured. None of them changes a bit.
#pragma once

#include <cstdlib>

namespace lockstep::cuda {

inline int tune(const char* name, int usual) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::atoi(value) : usual;
}

}  // namespace lockstep::cuda
