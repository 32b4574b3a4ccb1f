// mlx-lm's layout of Flash Next. It joins two matrices of each hyper-connection, keeps a table for each n-gram head,
// and leaves out the constants of the n-grams' hash.
#pragma once

#include "checkpoint/config.h"
#include "checkpoint/tensors.h"

namespace lockstep {

// Whether the n-gram table is stored by heads, as only this layout has it.
bool has_mlx_lm_table(const TensorStore& tensors, const Config& config);

// Cuts the joined matrices apart and adds the constants. It leaves any other checkpoint as it is.
void undo_mlx_lm_layout(TensorStore& tensors, const Config& config);

}  // namespace lockstep
