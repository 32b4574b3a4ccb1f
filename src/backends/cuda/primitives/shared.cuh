// Dynamic shared memory by its 32-bit address. Kernels that live on latency keep such addresses ready in registers,
// where the compiler would derive a pointer's anew at each use.
#pragma once

#include "backends/cuda/primitives/ptx.cuh"

namespace lockstep::cuda {

// Whole warps call this. The shuffle makes the result something to keep.
__device__ inline SharedAddress shared_base() { return __shfl_sync(0xFFFFFFFFU, shared_address(dynamic_shared()), 0); }

// Has a value computed here, and not where it is used.
template <typename T>
__device__ inline void compute_now(T& value) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
}

__device__ inline uint32_t load_shared_half(SharedAddress at) {
  uint32_t v;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(v) : "r"(at) : "memory");
  return v;
}

__device__ inline uint32_t load_shared_word(SharedAddress at) {
  uint32_t v;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(v) : "r"(at) : "memory");
  return v;
}

__device__ inline uint2 load_shared_pair(SharedAddress at) {
  uint2 v;
  asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(at) : "memory");
  return v;
}

__device__ inline uint4 load_shared_quad(SharedAddress at) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(at)
               : "memory");
  return v;
}

__device__ inline void store_shared(SharedAddress at, uint32_t v) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(at), "r"(v) : "memory");
}

__device__ inline void store_shared(SharedAddress at, uint2 v) {
  asm volatile("st.shared.v2.u32 [%0], {%1, %2};" ::"r"(at), "r"(v.x), "r"(v.y) : "memory");
}

__device__ inline void store_shared(SharedAddress at, uint4 v) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(at), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}

// Loads from global memory that keep their place among the other wrappers.
__device__ inline uint4 load_in_order(const uint4* global) {
  uint4 v;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(global)
               : "memory");
  return v;
}

__device__ inline float load_in_order(const float* global) {
  float v;
  asm volatile("ld.global.f32 %0, [%1];" : "=f"(v) : "l"(global) : "memory");
  return v;
}

}  // namespace lockstep::cuda
