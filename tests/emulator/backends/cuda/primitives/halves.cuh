// What src/backends/cuda/primitives/halves.cuh does, in plain C++.
#pragma once

#include "backends/cuda/primitives/ptx.cuh"

namespace lockstep::cuda {

inline float f16_of(uint32_t pair, int half) { return f16_to_float(static_cast<uint16_t>(pair >> (16 * half))); }

inline void multiply_add_halves(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const auto all = emulator::exchange(std::array{a[0], a[1], a[2], a[3], b0, b1});
  const unsigned t = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) {
    double sum = sums[i];
    for (int k = 0; k < 16; ++k) {
      sum += double{f16_of(all[t / 4 * 4 + k / 2 % 4][i / 2 + k / 8 * 2], k % 2)} *
             f16_of(all[(2 * (t % 4) + i % 2) * 4 + k / 2 % 4][4 + k / 8], k % 2);
    }
    sums[i] = static_cast<float>(sum);
  }
}

inline uint32_t pack_f16(float low, float high) { return to_f16(low) | uint32_t{to_f16(high)} << 16; }

// The kernels' sums are exact in fp32, so this rounds once.
inline uint32_t multiply_add_f16(uint32_t a, uint32_t b, uint32_t c) {
  return pack_f16(f16_of(a, 0) * f16_of(b, 0) + f16_of(c, 0), f16_of(a, 1) * f16_of(b, 1) + f16_of(c, 1));
}

inline uint32_t add_bytes(uint32_t word, uint32_t start) {
  return start + (word & 255) + (word >> 8 & 255) + (word >> 16 & 255) + (word >> 24);
}

}  // namespace lockstep::cuda
