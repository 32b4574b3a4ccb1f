#pragma once

#include <memory>
#include <string>

#include "ops/backend.h"

namespace lockstep {

// Why the CUDA backend cannot run here (not built, no driver, no GPU, no code for it); empty if it can.
std::string cuda_unavailable_reason();

// Throws an Error with that reason. Above 0, `most_bytes` caps what the whole process takes on the GPU: the device then
// reports no more as free.
std::unique_ptr<Backend> make_cuda_backend(size_t most_bytes = 0);

}  // namespace lockstep
