// Kernels that compute nothing.
#pragma once

#include "backends/cuda/context.h"

namespace lockstep::cuda {

// Starts only when everything before it has ended.
void mark_end(Context& context);
// Reads every byte once, to measure bandwidth.
void read_memory(Context& context, const Buffer& memory);

}  // namespace lockstep::cuda
