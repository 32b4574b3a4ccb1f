#pragma once

#include "ops/sampling.h"
#include "ops/tensor.h"

namespace lockstep {

// op::Sample for one row. Threads may take different rows at once.
void cpu_sample(const Sampling& sampling, RowsView logits, int row);

}  // namespace lockstep
