// Arithmetic on a thread's four neighbouring values.
#pragma once

#include "backends/cuda/primitives/arithmetic.cuh"

namespace lockstep::cuda {

__device__ inline float4 widened(uint2 bits) {
  return {low_float(bits.x), high_float(bits.x), low_float(bits.y), high_float(bits.y)};
}
__device__ inline uint2 narrowed(float4 x) { return {pack_bf16(x.x, x.y), pack_bf16(x.z, x.w)}; }
__device__ inline float4 load_four(const Bf16* from) { return widened(*reinterpret_cast<const uint2*>(from)); }

__device__ inline float4 plus(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
__device__ inline float4 times(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
__device__ inline float4 scaled(float4 a, float by) { return {a.x * by, a.y * by, a.z * by, a.w * by}; }
__device__ inline float dot_of(float4 a, float4 b) { return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, a.x * b.x))); }

// SiLU of a causal convolution. `taps` has one entry a channel, and `rows` one a tap, the oldest first.
__device__ inline float4 convolved(const float4* taps, const float4* rows) {
  return {silu(dot_of(taps[0], {rows[0].x, rows[1].x, rows[2].x, rows[3].x})),
          silu(dot_of(taps[1], {rows[0].y, rows[1].y, rows[2].y, rows[3].y})),
          silu(dot_of(taps[2], {rows[0].z, rows[1].z, rows[2].z, rows[3].z})),
          silu(dot_of(taps[3], {rows[0].w, rows[1].w, rows[2].w, rows[3].w}))};
}

// The value of the thread whose index in the warp differs by the bits of `mask`.
__device__ inline float exchange(float value, int mask) { return __shfl_xor_sync(kWholeWarp, value, mask); }

}  // namespace lockstep::cuda
