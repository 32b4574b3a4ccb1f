#pragma once

#include "backends/cuda/context.h"
#include "backends/cuda/cuda.h"

namespace lockstep::cuda {

std::unique_ptr<Exchange> join_nccl(Context& context, const RankPlace& place, const std::string& ticket);

}  // namespace lockstep::cuda
