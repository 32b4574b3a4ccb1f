// A warp's two jobs in a product with EXL3's weights: decoding a tile, and turning a run.
#pragma once

#include "backends/cuda/primitives/arithmetic.cuh"
#include "backends/cuda/primitives/halves.cuh"
#include "backends/cuda/primitives/shared.cuh"
#include "checkpoint/formats/trellis.h"

namespace lockstep::cuda {

// Thread t has a tile's values 8 t to 8 t + 7, which are its A operand. Each four are within 64 bits of the ring.
class TileDecoder {
 public:
  __device__ explicit TileDecoder(TrellisForm form)
      : multiplier_(form.codebook == Codebook::kMul1  ? kMul1
                    : form.codebook == Codebook::kMcg ? kMcg
                                                      : k3inst),
        addend_(form.codebook == Codebook::k3inst ? k3instAddend : 0) {
#pragma unroll
    for (int four = 0; four < 2; ++four) {
      const int last = form.end_bit(8 * thread_in_warp() + 4 * four + 3) - 1;
      shifts_[four] = 31 - last % 32;
#pragma unroll
      for (int back = 0; back < 3; ++back)
        offsets_[four][back] = 4 * (last / 32 - back + (last / 32 < back ? form.tile_words() : 0));
    }
#pragma unroll
    for (int i = 0; i < 3; ++i) distances_[i] = form.end_bit(3) - form.end_bit(i);
  }

  template <bool AddsBytes>
  __device__ __forceinline__ void decode(SharedAddress tile, uint32_t (&operand)[4]) const {
#pragma unroll
    for (int four = 0; four < 2; ++four) {
      uint32_t words[3];
#pragma unroll
      for (int back = 0; back < 3; ++back) words[back] = load_shared_word(tile + offsets_[four][back]);
      const uint32_t low = __funnelshift_r(words[0], words[1], shifts_[four]);
      const uint32_t high = __funnelshift_r(words[1], words[2], shifts_[four]);
      uint32_t products[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        products[i] = ((i == 3 ? low : __funnelshift_r(low, high, distances_[i % 3])) & 0xFFFF) * multiplier_ + addend_;
      operand[four] = values<AddsBytes>(products[0], products[1]);
      operand[2 + four] = values<AddsBytes>(products[2], products[3]);
    }
  }

 private:
  static constexpr uint32_t k3inst = kCodebookMultipliers[0];
  static constexpr uint32_t kMcg = kCodebookMultipliers[1];
  static constexpr uint32_t kMul1 = kCodebookMultipliers[2];

  template <bool AddsBytes>
  __device__ __forceinline__ static uint32_t values(uint32_t even, uint32_t odd) {
    if constexpr (AddsBytes) {
      // As an F16, 0x6400 plus the sum is 1024 plus the sum.
      const uint32_t sums = __byte_perm(add_bytes(even, 0x6400), add_bytes(odd, 0x6400), 0x5410);
      return multiply_add_f16(sums, 0x1EEE1EEEU, 0xC931C931U);
    } else {
      even = (even & kHalvesMask) ^ kHalvesFlips;
      odd = (odd & kHalvesMask) ^ kHalvesFlips;
      return multiply_add_f16(__byte_perm(even, odd, 0x5410), 0x3C003C00U, __byte_perm(even, odd, 0x7632));
    }
  }

  uint32_t multiplier_;
  uint32_t addend_;
  uint32_t offsets_[2][3];
  uint32_t shifts_[2];
  uint32_t distances_[3];  // from the last of four
};

// Four neighbours of a run, for each thread of a warp.
struct RunShare {
  float at[4];

  __device__ static RunShare of_f16(uint2 bits) {
    const auto half = [](uint32_t word) { return f16_to_float(static_cast<uint16_t>(word)); };
    return {{half(bits.x), half(bits.x >> 16), half(bits.y), half(bits.y >> 16)}};
  }

  __device__ __forceinline__ void scale(const RunShare& by) {
#pragma unroll
    for (int i = 0; i < 4; ++i) at[i] *= by.at[i];
  }

  __device__ __forceinline__ void turn() {
    const float pairs[4] = {at[0] + at[1], at[0] - at[1], at[2] + at[3], at[2] - at[3]};
#pragma unroll
    for (int i = 0; i < 4; ++i) at[i] = i < 2 ? pairs[i] + pairs[i + 2] : pairs[i - 2] - pairs[i];
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const float sign = (threadIdx.x & distance) != 0 ? -1 : 1;
#pragma unroll
      for (float& value : at) value = fmaf(sign, value, __shfl_xor_sync(kWholeWarp, value, distance));
    }
#pragma unroll
    for (float& value : at) value *= kTurnScale;
  }
};

}  // namespace lockstep::cuda
