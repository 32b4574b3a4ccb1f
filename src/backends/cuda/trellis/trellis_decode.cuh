// Decodes EXL3's tiles into the tensor cores' A operand.
#pragma once

#include "backends/cuda/primitives/arithmetic.cuh"
#include "backends/cuda/primitives/halves.cuh"
#include "backends/cuda/primitives/shared.cuh"
#include "checkpoint/formats/trellis.h"

namespace lockstep::cuda {

__device__ __forceinline__ TrellisForm uniform_form(TrellisForm form) {
  return {static_cast<uint8_t>(uniform(form.half_bits)),
          static_cast<Codebook>(uniform(static_cast<int>(form.codebook)))};
}

// The fewest loads that find a thread's values.
enum class Reach : uint8_t {
  kAllInTwoWords,
  kFourInTwoWords,
  kFourInThreeWords,
};

// Thread t has a tile's values 8 t to 8 t + 7, which are its A operand. Each four are within 64 bits of the ring.
class TileDecoder {
 public:
  __device__ explicit TileDecoder(TrellisForm form)
      : multiplier_(form.codebook == Codebook::kMcg ? kMcg : k3inst),
        addend_(form.codebook == Codebook::k3inst ? k3instAddend : 0) {
#pragma unroll
    for (int four = 0; four < 2; ++four) {
      const int last = form.end_bit(8 * thread_in_warp() + 4 * four + 3) - 1;
      shifts_[four] = 31 - last % 32;
#pragma unroll
      for (int back = 0; back < 3; ++back) {
        offsets_[four][back] = 16 * (last / 32 - back + (last / 32 < back ? form.tile_words() : 0));
        if (back < 2) compute_now(offsets_[four][back]);
      }
    }
#pragma unroll
    for (int i = 0; i < 3; ++i) distances_[i] = uniform(form.end_bit(3) - form.end_bit(i));
    far_shift_ = shifts_[1] + form.end_bit(7) - form.end_bit(3);
  }

  // Calls `body.template operator()<AddsBytes, Reach>()`. Unless they need three words, each four are within 32 bits.
  template <typename Body>
  __device__ __forceinline__ static void with_kind(TrellisForm form, const Body& body) {
    if (form.codebook != Codebook::kMul1) return body.template operator()<false, Reach::kFourInThreeWords>();
    if (form.half_bits <= 6 || form.half_bits == 8) return body.template operator()<true, Reach::kAllInTwoWords>();
    if (form.half_bits <= 10) return body.template operator()<true, Reach::kFourInTwoWords>();
    body.template operator()<true, Reach::kFourInThreeWords>();
  }

  // The four tiles that are interleaved.
  template <bool AddsBytes, Reach R>
  __device__ __forceinline__ void decode(SharedAddress tiles, uint32_t (*operands)[4]) const {
    constexpr bool kLoadsOnce = R == Reach::kAllInTwoWords;
    constexpr int kWords = R == Reach::kFourInThreeWords ? 3 : 2;
    uint32_t words[4][3] = {};
#pragma unroll
    for (int four = 0; four < 2; ++four) {
#pragma unroll
      for (int back = 0; back < (kLoadsOnce && four == 1 ? 0 : kWords); ++back) {
        const uint4 all = load_shared_quad(tiles + offsets_[kLoadsOnce ? 1 : four][back]);
        words[0][back] = all.x;
        words[1][back] = all.y;
        words[2][back] = all.z;
        words[3][back] = all.w;
      }
#pragma unroll
      for (int tile = 0; tile < 4; ++tile) {
        const uint32_t(&own)[3] = words[tile];
        const uint32_t low = kLoadsOnce && four == 0
                                 ? static_cast<uint32_t>((uint64_t{own[1]} << 32 | own[0]) >> far_shift_)
                                 : __funnelshift_r(own[0], own[1], shifts_[four]);
        const uint32_t high = kWords == 2 ? 0 : __funnelshift_r(own[1], own[2], shifts_[four]);
        uint32_t products[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint32_t state = (i == 3 ? low : __funnelshift_r(low, high, distances_[i % 3])) & 0xFFFF;
          products[i] = AddsBytes ? state * kMul1 : state * multiplier_ + addend_;
        }
        operands[tile][four] = values<AddsBytes>(products[0], products[1]);
        operands[tile][2 + four] = values<AddsBytes>(products[2], products[3]);
      }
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
  uint32_t far_shift_;     // of the first four, in the second four's words
  uint32_t distances_[3];  // from the last of four
};

}  // namespace lockstep::cuda
