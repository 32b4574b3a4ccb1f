// The keywords, vector types and intrinsics of CUDA C++ that the kernels use.
#pragma once

#include <math.h>

#include <bit>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "threads.h"

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __shared__ static
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

#define EMULATED_VECTORS(name, T)                            \
  struct alignas(2 * sizeof(T)) name##2 {                    \
    T x, y;                                                  \
  };                                                         \
  struct alignas(4 * sizeof(T)) name##4 {                    \
    T x, y, z, w;                                            \
  };                                                         \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMULATED_VECTORS(uint, uint32_t)
EMULATED_VECTORS(int, int32_t)
EMULATED_VECTORS(float, float)

template <typename T>
requires std::is_arithmetic_v<T>
constexpr T min(T a, T b) { return b < a ? b : a; }
template <typename T>
requires std::is_arithmetic_v<T>
constexpr T max(T a, T b) { return a < b ? b : a; }

inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline float __int_as_float(int32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline int32_t __float_as_int(float value) { return std::bit_cast<int32_t>(value); }
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline int __popc(uint32_t bits) { return std::popcount(bits); }
inline int __clz(uint32_t bits) { return std::countl_zero(bits); }
inline int __ffs(uint32_t bits) { return bits == 0 ? 0 : std::countr_zero(bits) + 1; }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> (8 * (selector >> (4 * i) & 7)) & 0xFF) << (8 * i);
  return result;
}

inline uint32_t __funnelshift_l(uint32_t low, uint32_t high, uint32_t shift) {
  return (uint64_t{high} << 32 | low) << (shift % 32) >> 32;
}

inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
  return (uint64_t{high} << 32 | low) >> (shift % 32);
}

template <typename T>
T __ldg(const T* from) {
  return *from;
}
template <typename T>
T __ldcg(const T* from) {
  return *from;
}
template <typename T>
T __ldcs(const T* from) {
  return *from;
}
template <typename T>
void __stcs(T* to, T value) {
  *to = value;
}

inline void __threadfence() {}
inline void __syncthreads() { emulator::sync_block(0, 0, 0); }
inline int __syncthreads_count(int vote) { return emulator::sync_block(0, 0, vote != 0); }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) > 0; }
inline int __syncthreads_and(int vote) { return __syncthreads_count(vote == 0) == 0; }
inline void __syncwarp(unsigned mask = 0xFFFFFFFFU) { emulator::exchange(0, mask); }

template <typename T>
T __shfl_sync(unsigned mask, T value, int source, unsigned width = 32) {
  return emulator::exchange(value, mask)[threadIdx.x % 32 / width * width + static_cast<unsigned>(source) % width];
}
template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int bits, unsigned width = 32) {
  return __shfl_sync(mask, value, threadIdx.x ^ bits, width);
}
template <typename T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, unsigned width = 32) {
  return __shfl_sync(mask, value, threadIdx.x - (threadIdx.x % width >= delta ? delta : 0), width);
}
template <typename T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, unsigned width = 32) {
  return __shfl_sync(mask, value, threadIdx.x + (threadIdx.x % width + delta < width ? delta : 0), width);
}

template <typename T, typename Join>
T across_emulated_warp(unsigned mask, T value, Join join) {
  const auto all = emulator::exchange(value, mask);
  T result = all[0];
  for (int i = 1; i < 32; ++i) result = join(result, all[i]);
  return result;
}
template <typename T>
T __reduce_add_sync(unsigned mask, T value) {
  return across_emulated_warp(mask, value, std::plus<T>());
}
template <typename T>
T __reduce_max_sync(unsigned mask, T value) {
  return across_emulated_warp(mask, value, max<T>);
}
template <typename T>
T __reduce_min_sync(unsigned mask, T value) {
  return across_emulated_warp(mask, value, min<T>);
}
inline unsigned __reduce_or_sync(unsigned mask, unsigned value) {
  return across_emulated_warp(mask, value, std::bit_or<>());
}
inline unsigned __ballot_sync(unsigned mask, int vote) {
  return __reduce_or_sync(mask, unsigned{vote != 0} << threadIdx.x % 32);
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote == 0) == 0; }
template <typename T>
unsigned __match_any_sync(unsigned mask, T value) {
  const auto all = emulator::exchange(value, mask);
  unsigned same = 0;
  for (int i = 0; i < 32; ++i) same |= unsigned{all[i] == value} << i;
  return same;
}

template <std::integral T>
T atomicAdd(T* at, std::type_identity_t<T> value) {
  return std::exchange(*at, *at + value);
}
template <std::integral T>
T atomicOr(T* at, std::type_identity_t<T> value) {
  return std::exchange(*at, *at | value);
}
template <std::integral T>
T atomicMax(T* at, std::type_identity_t<T> value) {
  return std::exchange(*at, max(*at, value));
}
template <std::integral T>
T atomicMin(T* at, std::type_identity_t<T> value) {
  return std::exchange(*at, min(*at, value));
}
template <std::integral T>
T atomicExch(T* at, std::type_identity_t<T> value) {
  return std::exchange(*at, value);
}
