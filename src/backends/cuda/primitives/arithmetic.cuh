// Small device arithmetic that the kernels share, so that equal formulas give equal bits.
#pragma once

#include "backends/cuda/primitives/ptx.cuh"
#include "backends/cuda/primitives/shared.cuh"
#include "base/numbers.h"

// After a long lambda's parameters. Left a call, it would keep what it captures in local memory.
#define LOCKSTEP_INLINED __attribute__((always_inline))

namespace lockstep::cuda {

constexpr unsigned kWholeWarp = 0xFFFFFFFFU;
constexpr float kLog2E = 1.4426950408889634F;

__device__ inline int thread_index() { return static_cast<int>(threadIdx.x); }
__device__ inline int warp_index() { return static_cast<int>(threadIdx.x / 32); }
// Tells the compiler that a value is equal across the warp, so that it keeps what follows from it in uniform registers.
__device__ inline int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }
__device__ inline int thread_in_warp() { return static_cast<int>(threadIdx.x % 32); }

// Nothing that depends on these is worked out ahead of the call and held in registers.
__device__ __forceinline__ unsigned thread_index_anew() {
  unsigned thread = threadIdx.x;
  compute_now(thread);
  return thread;
}
__device__ __forceinline__ unsigned thread_anew() { return thread_index_anew() % 32; }

__device__ inline float low_float(uint32_t pair) { return __uint_as_float(pair << 16); }
__device__ inline float high_float(uint32_t pair) { return __uint_as_float(pair & 0xFFFF0000U); }

__device__ inline float sigmoid(float x) { return hardware_reciprocal(1 + hardware_exp2(x * -kLog2E)); }
__device__ inline float silu(float x) { return x * sigmoid(x); }

// Whole turns come off in two exact parts, since the fast functions are good only within one.
__device__ inline float2 cosine_sine(float angle) {
  const float turns = rintf(angle * 0.15915494F);
  return hardware_cosine_sine(fmaf(turns, 1.7484555e-7F, fmaf(turns, -6.2831855F, angle)));
}

// Rounded down, for a dividend under 2^20, in a fifth of the instructions that `/` takes.
__device__ inline int small_quotient(int dividend, int divisor) {
  return static_cast<int>((static_cast<float>(dividend) + 0.5F) * hardware_reciprocal(static_cast<float>(divisor)));
}

// Over each aligned group of `Threads` threads, which all get the same bits.
template <int Threads = 32>
__device__ inline float warp_sum(float value) {
#pragma unroll
  for (int distance = Threads / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kWholeWarp, value, distance);
  return value;
}

// Eight values that are stored as 16 bytes of bf16.
struct Octet {
  float at[8];

  __device__ static Octet unpack(uint4 v) {
    return {{low_float(v.x), high_float(v.x), low_float(v.y), high_float(v.y), low_float(v.z), high_float(v.z),
             low_float(v.w), high_float(v.w)}};
  }
  __device__ static Octet load(const Bf16* from) { return unpack(*reinterpret_cast<const uint4*>(from)); }
  __device__ static Octet load(const float* from) {
    const float4 a = reinterpret_cast<const float4*>(from)[0];
    const float4 b = reinterpret_cast<const float4*>(from)[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }
  [[nodiscard]] __device__ uint4 pack() const {
    return {pack_bf16(at[0], at[1]), pack_bf16(at[2], at[3]), pack_bf16(at[4], at[5]), pack_bf16(at[6], at[7])};
  }
  __device__ void store(Bf16* to) const { *reinterpret_cast<uint4*>(to) = pack(); }

  [[nodiscard]] __device__ Octet plus(float factor, const Octet& other) const {
    Octet sum;
#pragma unroll
    for (int i = 0; i < 8; ++i) sum.at[i] = fmaf(factor, other.at[i], at[i]);
    return sum;
  }

  // Continues `sum` with each value's square, in order.
  [[nodiscard]] __device__ float add_squares(float sum) const {
#pragma unroll
    for (const float value : at) sum = fmaf(value, value, sum);
    return sum;
  }
};

}  // namespace lockstep::cuda
