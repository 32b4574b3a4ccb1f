// Makes the screen from the packed matrix, a warp to a tile.
#pragma once

#include "backends/cuda/launch.cuh"
#include "backends/cuda/primitives/arithmetic.cuh"
#include "backends/cuda/screen/screen.h"

namespace lockstep::cuda::screen {

// A vector's step follows its largest value, taken as at least the first of these. From the second on, or with a NaN,
// it is not bounded. So no sum of products overflows, and what underflows is far less than any bound.
constexpr float kLeastLargest = 0x1p-40F;
constexpr float kMostLargest = 0x1p40F;
constexpr float kMostWeightCode = 127;
constexpr float kMostInputCode = 127 * 256 + 127;  // two signed bytes
constexpr float kNormSlack = 1.002F;               // for a sum of squares in fp32, and the products that follow

// Magnitudes are compared as bits, where NaN is the largest.
__device__ inline uint32_t larger_magnitude(uint32_t largest, uint4 values) {
#pragma unroll
  for (const uint32_t pair : {values.x, values.y, values.z, values.w})
    largest = max(largest, max(pair << 16 & 0x7FFF0000U, pair & 0x7FFF0000U));
  return largest;
}

struct CopyToScreen : Kernel {
  static constexpr int kThreads = 128;
  static constexpr bool kLoadsWeights = true;
  Packed full;
  PackedScreen screen;

  // Columns 4 c to 4 c + 3 of a run of 16, which two threads hold in the packed matrix.
  __device__ static uint2 four_of(const std::byte* unit, int row, int run) {
    const int c = thread_in_warp() % 4;
    const auto pair = [&](int i) {
      return *reinterpret_cast<const uint32_t*>(unit + word_offset(row, c % 2 * 2 + i, 2 * run + c / 2));
    };
    return {pair(0), pair(1)};
  }

  __device__ void copy_row(int tile, int row) const {
    uint32_t bits = bits_of(kLeastLargest);
    for (int run = 0; run < 4 * full.units; ++run) {
      const uint2 four = four_of(full.unit_at(0, tile, run / 4), row, run % 4);
      bits = larger_magnitude(bits, {four.x, four.y, 0, 0});
    }
    for (const int distance : {1, 2}) bits = max(bits, __shfl_xor_sync(kWholeWarp, bits, distance));
    const bool bounded = bits < bits_of(kMostLargest);
    const float step = bounded ? __uint_as_float(bits) / kMostWeightCode : 0;

    float squares = 0;
    float rest_squares = 0;
    for (int run = 0; run < 4 * full.units; ++run) {
      const uint2 four = four_of(full.unit_at(0, tile, run / 4), row, run % 4);
      uint32_t word = 0;
      for (const float weight : {high_float(four.y), low_float(four.y), high_float(four.x), low_float(four.x)}) {
        const float steps = bounded ? weight / step : 0;
        const float code = rintf(steps);
        squares = fmaf(steps, steps, squares);
        rest_squares = fmaf(steps - code, steps - code, rest_squares);
        word = word << 8 | static_cast<uint8_t>(static_cast<int>(code));
      }
      const size_t operand = size_t{2} * tile * full.units + run / 2;
      reinterpret_cast<uint32_t*>(screen.codes)[(operand * 32 + thread_in_warp()) * 4 + run % 2 * 2 + row / 8] = word;
    }

    // Against |w| |x|: the input's rest, then the tensor cores, which cut 17 terms to 24 bits for each 16 columns, and
    // then the few roundings here and in the estimate.
    const auto columns = static_cast<float>(full.units * kUnitColumns);
    const float share = 0.51F * sqrtf(columns) / kMostInputCode + columns * 0x1p-22F + 0x1p-18F;
    const float rest = sqrtf(warp_sum<4>(rest_squares)) + 0x1p-10F;
    const float reach = step * (rest + share * (sqrtf(warp_sum<4>(squares)) + rest)) * kNormSlack;
    screen.rows[tile * kTileRows + row] = {step, bounded ? reach : HUGE_VALF};
  }

  __device__ void run(Turn turn) const {
    turn.wait();
    const int tile = static_cast<int>(blockIdx.x) * (kThreads / 32) + warp_index();
    if (tile >= full.tiles) return;
    for (int row = thread_in_warp() / 4; row < kTileRows; row += 8) copy_row(tile, row);
  }
};

}  // namespace lockstep::cuda::screen
