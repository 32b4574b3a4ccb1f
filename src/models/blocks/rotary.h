#pragma once

#include <vector>

#include "checkpoint/config.h"
#include "ops/batch.h"

namespace lockstep {

struct Rotary {
  std::vector<float> frequencies;  // radians a position, for each rotated pair
  float scale = 1;                 // multiplies the cosine and the sine
  SpatialPairs spatial;
};

// From rope_parameters, or the older rope_scaling and rope_theta. The types are default, linear, llama3 and yarn.
Rotary read_rotary(const Config& config, int head_width);

}  // namespace lockstep
