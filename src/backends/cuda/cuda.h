#pragma once

#include <memory>
#include <string>

#include "ops/backend.h"

namespace lockstep {

// Why the CUDA backend cannot run here (not built, no driver, no GPU, no code for it); empty if it can.
std::string cuda_unavailable_reason();

// Throws an Error with that reason.
std::unique_ptr<Backend> make_cuda_backend();

}  // namespace lockstep
