#pragma once

#include "backends/cuda/matmul/product.h"
#include "backends/cuda/weights/repack.h"

namespace lockstep::cuda {

void repack_trellis(Context& context, const StagedParts& parts, const Packed& packed);

// The tokens that a group should hold when experts have `mean_tokens` each.
int trellis_group_tokens(double mean_tokens);
void multiply_trellis(Context& context, const Product& product, const Groups& groups = {});

}  // namespace lockstep::cuda
