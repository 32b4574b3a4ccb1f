// The rows of a panel of GGUF's blocks.
#pragma once

#include "backends/cpu/weights/panel.h"

namespace lockstep {

// `blocks` are one whole row's.
void fill_strips(const Panel& panel, int row, const std::byte* blocks);
void copy_strips(const Panel& to, int row, const Panel& from, int from_row);
void read_strips(const Panel& panel, int row, Bf16* out);

}  // namespace lockstep
