#pragma once

#include "ops/sampling.h"
#include "ops/tensor.h"

namespace lockstep {

// Backend::sample for one row. Threads may take different rows at once.
void cpu_sample(const Sampling& sampling, RowsView logits, int row);

}  // namespace lockstep
