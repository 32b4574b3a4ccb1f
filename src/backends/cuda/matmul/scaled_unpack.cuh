// Turns the codes of scaled.h into bf16, exactly, and its scales into floats.
//
// An unsigned code of up to eight bits, taken as a bf16's lowest bits, is its own value times 2^-133.
#pragma once

#include "backends/cuda/matmul/unpack.cuh"

namespace lockstep::cuda {

using ScaledCodes = ScaledLayout::Codes;
using ScaledScales = ScaledLayout::Scales;

// `codes` has one in the low bits of each half.
template <ScaledCodes C>
__device__ inline uint32_t decode_pair(uint32_t codes) {
  if constexpr (C == ScaledCodes::kUnsigned) return multiply_bf16(codes, 0x7F007F00U);  // 2^127
  if constexpr (C == ScaledCodes::kBf16) return codes;
  return multiply_bf16((codes << 4 & 0x07F007F0U) | (codes << 8 & 0x80008000U), 0x7B807B80U);  // 2^120
}

// What a code of 1 unpacks to, twice.
__device__ inline uint32_t unit_pair(const ScaledLayout& layout) {
  return layout.codes == ScaledCodes::kUnsigned ? 0x3C803C80U : 0x3F803F80U;
}

struct Factors {
  float scale;
  float bias;

  __device__ static Factors decode(ScaledScales kind, uint32_t word, uint32_t second_word) {
    if (kind == ScaledScales::kBf16Pair) return {low_float(word), high_float(word)};
    if (kind == ScaledScales::kF16Pair) {
      return {f16_to_float(static_cast<uint16_t>(word)), f16_to_float(static_cast<uint16_t>(word >> 16))};
    }
    return {float_from_bits(word), float_from_bits(second_word)};
  }
};

// One thread's part of a unit in shared memory.
struct ScaledFragments {
  uint32_t codes[2 * kUnitRuns][4];  // A operands
  Factors factors[kUnitRuns][2];     // of rows g and g + 8

  __device__ ScaledFragments(const ScaledLayout& layout, SharedAddress unit) {
    const SharedAddress words = unit + plane_word_offset(thread_in_warp(), 0, 0);
    if (layout.bits == 4) {
      unpack_codes<ScaledCodes::kUnsigned, 4>(words);
    } else if (layout.codes == ScaledCodes::kE4m3) {
      unpack_codes<ScaledCodes::kE4m3, 8>(words);
    } else if (layout.bits == 8) {
      unpack_codes<ScaledCodes::kUnsigned, 8>(words);
    } else if (layout.bits == 6) {
      unpack_codes<ScaledCodes::kUnsigned, 6>(words);
    } else if (layout.bits == 5) {
      unpack_codes<ScaledCodes::kUnsigned, 5>(words);
    } else if (layout.bits == 3) {
      unpack_codes<ScaledCodes::kUnsigned, 3>(words);
    } else if (layout.bits == 2) {
      unpack_codes<ScaledCodes::kUnsigned, 2>(words);
    } else {
      unpack_codes<ScaledCodes::kBf16, 16>(words);
    }
    if (layout.scales == ScaledScales::kBf16Pair) {
      unpack_factors(layout, ScaledScales::kBf16Pair, unit);
    } else if (layout.scales == ScaledScales::kFloat) {
      unpack_factors(layout, ScaledScales::kFloat, unit);
    } else {
      unpack_factors(layout, layout.scales, unit);
    }
    if (layout.has_zero_points) {
#pragma unroll
      for (int i = 0; i < 2 * kUnitRuns; ++i) factors[i / 2][i % 2].bias *= factors[i / 2][i % 2].scale;
    }
  }

 private:
  template <int Width>
  __device__ static uint32_t take_plane(const uint2* words, int pair, int half) {
    const uint2 both = words[pair % 8 * Width / 8];
    return (pair < 8 ? both.x : both.y) >> (pair * Width % 8 + 8 * half) & ((1U << Width) - 1) * 0x10001U;
  }

  template <ScaledCodes C, int Bits>
  __device__ void unpack_codes(SharedAddress first) {
    constexpr int kLow = low_plane_bits(Bits);
    uint2 words[Bits];
#pragma unroll
    for (int i = 0; i < Bits; ++i) words[i] = load_shared_pair(first + plane_word_offset(0, i, 0));
#pragma unroll
    for (int pair = 0; pair < 16; ++pair) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t both = take_plane<kLow>(words, pair, half);
        if constexpr (Bits > kLow) both |= take_plane<Bits - kLow>(words + kLow, pair, half) << kLow;
        codes[pair / 2][pair % 2 * 2 + half] = decode_pair<C>(both);
      }
    }
  }

  __device__ void unpack_factors(const ScaledLayout& layout, ScaledScales kind, SharedAddress unit) {
#pragma unroll
    for (int run = 0; run < kUnitRuns; ++run) {
      const SharedAddress at = unit + layout.scale_offset(thread_in_warp() / 4, run >> layout.group_shift);
      const uint2 words = load_shared_pair(at);
      const uint2 second = kind == ScaledScales::kTwoFloats ? load_shared_pair(at + layout.scale_bytes()) : uint2{};
      factors[run][0] = Factors::decode(kind, words.x, second.x);
      factors[run][1] = Factors::decode(kind, words.y, second.y);
    }
  }
};

// One weight of a unit in global memory, before the row's scale.
__device__ inline float scaled_weight(const ScaledLayout& layout, const std::byte* unit, int row, int column) {
  const int pair = column % 64 / 8;
  const auto plane = [&](int first_word, int width) {
    const auto byte = unit[ScaledLayout::byte_offset(row, column, first_word + pair * width / 8)];
    return static_cast<uint32_t>(byte) >> (pair * width % 8) & ((1U << width) - 1);
  };
  const int low = low_plane_bits(layout.bits);
  const uint32_t code = plane(0, low) | (layout.bits > low ? plane(low, layout.bits - low) << low : 0);
  const uint32_t value = layout.codes == ScaledCodes::kUnsigned ? decode_pair<ScaledCodes::kUnsigned>(code)
                         : layout.codes == ScaledCodes::kE4m3   ? decode_pair<ScaledCodes::kE4m3>(code)
                                                                : code;
  const auto* words =
      reinterpret_cast<const uint32_t*>(unit + layout.scale_offset(row, column / kRunColumns >> layout.group_shift));
  const Factors factors = Factors::decode(
      layout.scales, words[0], layout.scales == ScaledScales::kTwoFloats ? words[layout.scale_bytes() / 4] : 0);
  if (layout.scales == ScaledScales::kFloat) return factors.scale * low_float(value);
  const float bias = layout.has_zero_points ? factors.bias * factors.scale : factors.bias;
  return fmaf(factors.scale, low_float(value), bias * low_float(unit_pair(layout)));
}

}  // namespace lockstep::cuda
