// What MLX's converters do to a checkpoint besides quantizing it.
#pragma once

#include <string>

#include "checkpoint/config.h"
#include "checkpoint/tensors.h"

namespace lockstep {

// Gives tensors that have MLX's names those of transformers. Other tensors keep theirs.
void undo_mlx_names(TensorStore& tensors);

// MLX files may hold 1 + w in the norms that multiply by it, and nothing in them says so. These decide it for a whole
// model, whose layers' names start with `trunk`. Both are false for files that MLX did not write.
bool qwen3_5_norms_hold_one(const TensorStore& tensors, const std::string& trunk, int layers);
// Throws an Error if the norms' values fit neither reading.
bool flash_next_norms_hold_one(TensorStore& tensors, const std::string& trunk, const Config& config);

}  // namespace lockstep
