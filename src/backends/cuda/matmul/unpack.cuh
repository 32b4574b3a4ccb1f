// Turns packed codes into bf16, exactly, with a mask and one multiplication a pair.
//
// A code's bits are placed as a bf16's sign, lowest exponent bits and highest mantissa bits. That number, subnormal
// codes included, is the code's value times 2^-126 (E2M1) or 2^-120 (E4M3); the stored scales carry the rest.
#pragma once

#include "backends/cuda/primitives/arithmetic.cuh"
#include "backends/cuda/primitives/shared.cuh"
#include "backends/cuda/weights/packed.h"

namespace lockstep::cuda {

constexpr uint32_t kE2m1Bits = 0x81C081C0U;
constexpr uint32_t kE4m3Bits = 0x87F087F0U;

// Pair `index` of a word, before its scale.
template <Format F>
__device__ inline uint32_t take_pair(uint32_t word, int index) {
  if constexpr (F == Format::kNvfp4) {
    // Three pairs lie in a word as they do in bf16. The bits that they leave are spread by one product with no carry.
    if (index < 3) return (index == 0 ? word : __funnelshift_l(word, word, 32 - 3 * index)) & kE2m1Bits;
    return (word & 0x001B001BU) * 0x4108U & kE2m1Bits;
  } else if constexpr (F == Format::kMxfp8) {
    return index == 0 ? word & kE4m3Bits : ((word << 4) & 0x80F080F0U) | ((word >> 4) & 0x07000700U);
  } else {
    return word;
  }
}

// The inverse: the bits of a word that give `pair`.
__device__ inline uint32_t place_pair(Format format, uint32_t pair, int index) {
  if (format == Format::kNvfp4) {
    if (index < 3) return __funnelshift_l(pair, pair, 3 * index);
    return (pair & 0x00C000C0U) >> 3 | (pair & 0x01000100U) >> 8 | (pair & 0x80008000U) >> 14;
  }
  return format == Format::kBf16 || index == 0 ? pair : ((pair & 0x80F080F0U) >> 4) | ((pair & 0x07000700U) << 4);
}

// The multipliers for bytes `odd` and `odd` + 2 of a word of scales. An NVFP4 scale is stored as five exponent bits
// and three of mantissa, an MXFP8 one as a whole exponent.
template <Format F>
__device__ inline uint32_t take_scales(uint32_t word, int odd) {
  if constexpr (F == Format::kNvfp4) return mask_and_set(odd != 0 ? word >> 4 : word << 4, 0x0FF00FF0U, 0x70007000U);
  return (odd != 0 ? word >> 1 : word << 7) & 0x7F807F80U;
}

// One thread's A operands for the four steps of a unit.
struct Fragments {
  uint32_t at[4][4];
};

// Where one thread's part of a unit is.
struct UnitAddress {
  SharedAddress codes;
  SharedAddress scales;

  template <Format F>
  __device__ static UnitAddress offsets() {
    UnitAddress offsets{threadIdx.x % 32 * 16, code_bytes(F) + threadIdx.x % 32 / 4 * 2 * row_scale_bytes(F)};
    compute_now(offsets.codes);
    compute_now(offsets.scales);
    return offsets;
  }
  [[nodiscard]] __device__ UnitAddress plus(uint32_t bytes) const { return {codes + bytes, scales + bytes}; }
};

// The steps from `First` to `End`, which are even. The others are left undefined.
template <Format F, int First = 0, int End = 4>
__device__ inline Fragments unpack_unit(const UnitAddress& unit) {
  constexpr int kPairsPerWord = 8 / row_words(F);
  uint32_t words[2][row_words(F)];
#pragma unroll
  for (int i = First / kPairsPerWord; i < ceil_div(End, kPairsPerWord); ++i) {
    const uint4 chunk = load_shared_quad(unit.codes + i * 512);
    words[0][2 * i] = chunk.x;
    words[1][2 * i] = chunk.y;
    words[0][2 * i + 1] = chunk.z;
    words[1][2 * i + 1] = chunk.w;
  }
  uint2 scales{};
  if constexpr (F == Format::kNvfp4) scales = load_shared_pair(unit.scales);
  if constexpr (F == Format::kMxfp8) scales.x = load_shared_word(unit.scales);
  Fragments fragments;
#pragma unroll
  for (int pair = 2 * First; pair < 2 * End; ++pair) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int step = pair / 2;
      uint32_t value = take_pair<F>(words[half][pair / kPairsPerWord], pair % kPairsPerWord);
      if constexpr (F == Format::kNvfp4) {
        value = multiply_bf16(value, both_halves(take_scales<F>(half != 0 ? scales.y : scales.x, step % 2), step / 2));
      } else if constexpr (F == Format::kMxfp8) {
        value = multiply_bf16(value, both_halves(take_scales<F>(scales.x, step / 2), half));
      }
      fragments.at[step][pair % 2 * 2 + half] = value;
    }
  }
  return fragments;
}

// Columns 8 * pair + 2 * c and the next, of one row of a unit.
template <Format F>
__device__ inline uint32_t unpack_pair(const std::byte* unit, int row, int pair, int c) {
  constexpr int kPairsPerWord = 8 / row_words(F);
  const uint32_t word = *reinterpret_cast<const uint32_t*>(unit + word_offset(row, c, pair / kPairsPerWord));
  const uint32_t value = take_pair<F>(word, pair % kPairsPerWord);
  if constexpr (F == Format::kBf16) return value;
  const auto scale = static_cast<uint32_t>(unit[scale_offset(F, row) + pair * row_scale_bytes(F) / 8]);
  return multiply_bf16(value, both_halves(take_scales<F>(scale, 0), 0));
}

// A finished sum. Adding zero makes a zero's sign the same whichever kernel summed it.
__device__ inline float scaled(float total, float row_scale) { return fmaf(total, row_scale, 0.0F); }

}  // namespace lockstep::cuda
