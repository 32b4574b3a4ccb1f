#pragma once

#include <functional>
#include <string>
#include <vector>

#include "backends/cuda/limits.h"
#include "diagnostics/cases/cases.h"

namespace lockstep::contract {

// Runs the cases that the filter names, judges the kernels' limits, and prints a line for each, then the summary.
// Returns whether nothing failed and no control was missed. Throws an Error if the filter names nothing.
bool run_contract(Backend& backend, const Settings& settings, const std::vector<Case>& cases,
                  const std::vector<KernelLimits>& limits, const std::function<void(const std::string&)>& print);

}  // namespace lockstep::contract
