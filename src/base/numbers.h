// Small number types and integer helpers, for host and device code alike.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define LOCKSTEP_HOST_DEVICE __host__ __device__
#else
#define LOCKSTEP_HOST_DEVICE
#endif

namespace lockstep {

using Token = int32_t;

template <typename T>
LOCKSTEP_HOST_DEVICE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
LOCKSTEP_HOST_DEVICE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

LOCKSTEP_HOST_DEVICE inline float float_from_bits(uint32_t bits) {
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

LOCKSTEP_HOST_DEVICE inline uint32_t bits_of(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

struct Bf16 {
  uint16_t bits;
};

LOCKSTEP_HOST_DEVICE inline float to_float(Bf16 value) { return float_from_bits(uint32_t{value.bits} << 16); }

// To nearest, ties to even. Every NaN becomes 0x7FFF, as it does in the GPU's own conversion.
LOCKSTEP_HOST_DEVICE inline Bf16 to_bf16(float value) {
#ifdef __CUDA_ARCH__
  uint16_t rounded;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded) : "f"(value));
  return {rounded};
#else
  const uint32_t bits = bits_of(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return {0x7FFF};
  return {static_cast<uint16_t>((bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16)};
#endif
}

LOCKSTEP_HOST_DEVICE inline float round_to_bf16(float value) { return to_float(to_bf16(value)); }

LOCKSTEP_HOST_DEVICE inline float f16_to_float(uint16_t half) {
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
#else
  const uint32_t sign = (half & 0x8000U) << 16;
  const uint32_t rest = (half & 0x7FFFU) << 13;
  if ((half & 0x7C00U) == 0x7C00U) return float_from_bits(sign | 0x7F800000U | rest);
  return float_from_bits(sign | rest) * 0x1p112F;
#endif
}

// To nearest, ties to even. A value past the largest becomes that.
inline uint16_t to_f16(float value) {
  const uint32_t sign = bits_of(value) >> 16 & 0x8000U;
  const uint32_t size = bits_of(value) & 0x7FFFFFFFU;
  if (size > 0x7F800000U) return 0x7FFF;
  if (size >= bits_of(65504)) return static_cast<uint16_t>(sign | 0x7BFFU);
  // Beside 0.5, fp32 has the steps of F16's subnormals.
  if (size < bits_of(0x1p-14F)) return static_cast<uint16_t>(sign | (bits_of(float_from_bits(size) + 0.5F) & 0x7FFU));
  return static_cast<uint16_t>(sign | (size - (112U << 23) + 0xFFFU + (size >> 13 & 1U)) >> 13);
}

LOCKSTEP_HOST_DEVICE inline float e4m3_to_float(uint8_t code) {
  if ((code & 0x7FU) == 0x7FU) return float_from_bits(0x7FC00000U);
  return float_from_bits(((code & 0x80U) << 24) | ((code & 0x7FU) << 20)) * 0x1p120F;
}

// The low four bits of `code`.
LOCKSTEP_HOST_DEVICE inline float e2m1_to_float(uint8_t code) {
  return float_from_bits(((code & 8U) << 28) | ((code & 7U) << 22)) * 0x1p126F;
}

// 2^(code - 127).
LOCKSTEP_HOST_DEVICE inline float e8m0_to_float(uint8_t code) {
  if (code == 0xFF) return float_from_bits(0x7FC00000U);
  return code == 0 ? 0x1p-127F : float_from_bits(uint32_t{code} << 23);
}

}  // namespace lockstep
