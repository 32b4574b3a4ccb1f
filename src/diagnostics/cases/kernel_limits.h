// Gate 6: whether a compiled kernel fits the GPUs that it was compiled for.
#pragma once

#include <string>
#include <vector>

#include "backends/cuda/limits.h"

namespace lockstep::contract {

// One line for each limit that the kernel passes.
std::vector<std::string> limit_problems(const KernelLimits& kernel);

}  // namespace lockstep::contract
