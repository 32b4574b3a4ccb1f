#pragma once

#include <memory>

#include "ops/backend.h"

namespace lockstep {

// `threads` 0 takes every core that the process may use. The bits do not depend on it.
std::unique_ptr<Backend> make_cpu_backend(int threads);

}  // namespace lockstep
