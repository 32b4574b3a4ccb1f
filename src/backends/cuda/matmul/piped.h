// The piped product, for passes that fill the GPU with tiles of 256 rows.
#pragma once

#include "backends/cuda/matmul/product.h"

namespace lockstep::cuda {

// Whether the kernel takes this format and this output.
bool suits_piped(const Product& product);
// What a mix needs beyond that.
bool suits_piped_mix(const Product& product, RowsView normed);

// False, with nothing launched, if the product does not suit the kernel or is too small for it. Bank b takes the b-th
// run of the input's columns, and writes the b-th run of the output's rows. A mix comes with its normed streams.
bool multiply_piped(Context& context, const Product& product, RowsView normed = {}, int slices_apart = 1);

// The same for blocks of few `tokens`, which do not add slices.
bool multiply_short(Context& context, const Product& product, RowsView normed, int tokens, int slices_apart);

// The most tokens that a group should hold when experts have `mean_tokens` each.
int piped_group_tokens(const Context& context, const Product& product, double mean_tokens);
// Takes the first `*used` groups.
void multiply_piped(Context& context, const Product& product, const Groups& groups, const int32_t* used);

}  // namespace lockstep::cuda
