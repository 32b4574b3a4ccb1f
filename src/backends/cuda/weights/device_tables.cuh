#pragma once

#include "backends/cuda/primitives/ptx.cuh"
#include "checkpoint/blocks/block_tables.h"

namespace lockstep::cuda {

// Each file of kernels that reads it has a copy, of 20 KB.
static __device__ const BlockTables kDeviceTables = make_block_tables();

}  // namespace lockstep::cuda
