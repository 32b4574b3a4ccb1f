// What each wrapper of src/backends/cuda/primitives/ptx.cuh does, in plain C++.
#pragma once

#include <array>
#include <chrono>

#include "base/numbers.h"
#include "cuda_runtime.h"

namespace lockstep::cuda {

template <typename T = unsigned char>
T* dynamic_shared() {
  return reinterpret_cast<T*>(emulator::dynamic_shared());
}

constexpr bool kStartsEarly = false;
constexpr bool kIsDatacentreBlackwell = false;
inline void wait_for_previous_kernel() { emulator::note_wait(); }
inline void forgo_previous_kernel() { emulator::note_wait(); }
inline void release_next_kernel() {}
inline uint64_t clock_nanoseconds() { return std::chrono::steady_clock::now().time_since_epoch().count(); }
inline void sync_group(int id, int threads) { emulator::sync_block(id, threads, 0); }

inline uint4 load_streaming(const uint4* global) { return *global; }
inline void prefetch_to_l2(const void*) {}
inline void prefetch_range_to_l2(const void*, uint32_t) {}

inline void copy_async(void* shared, const void* global, bool present = true) {
  emulator::queue_copy(shared, present ? global : nullptr, 16);
}
inline void commit_copies() { emulator::commit_copies(); }
template <int Pending>
void wait_for_copies() {
  emulator::land_copies(Pending);
}

inline void store_bulk(void* global, const void* shared, uint32_t size_bytes) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) memcpy(global, shared, size_bytes);
}
inline void wait_for_bulk_stores() { __syncwarp(); }

inline void load_matrices(uint32_t (&out)[4], const void* shared_row) {
  const auto rows = emulator::exchange(*static_cast<const uint4*>(shared_row));
  const unsigned t = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) out[i] = (&rows[8 * i + t / 4].x)[t % 4];
}

inline void load_matrices_transposed(uint32_t (&out)[4], const void* shared_row) {
  const auto rows = emulator::exchange(std::bit_cast<std::array<uint16_t, 8>>(*static_cast<const uint4*>(shared_row)));
  const unsigned t = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i)
    out[i] = rows[8 * i + 2 * (t % 4)][t / 4] | uint32_t{rows[8 * i + 2 * (t % 4) + 1][t / 4]} << 16;
}

inline double pair_product(uint32_t a, uint32_t b) {
  return double{float_from_bits(a << 16)} * float_from_bits(b << 16) +
         double{float_from_bits(a & 0xFFFF0000U)} * float_from_bits(b & 0xFFFF0000U);
}

inline void multiply_add(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  struct Operands {
    uint32_t a[4];
    uint32_t b[2];
  };
  const auto all = emulator::exchange(Operands{{a[0], a[1], a[2], a[3]}, {b0, b1}});
  const unsigned t = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) {
    double sum = sums[i];
    for (int k = 0; k < 8; ++k) {
      sum += pair_product(all[t / 4 * 4 + k % 4].a[i / 2 + k / 4 * 2], all[(2 * (t % 4) + i % 2) * 4 + k % 4].b[k / 4]);
    }
    sums[i] = static_cast<float>(sum);
  }
}

inline void multiply_add_eight(float (&sums)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  multiply_add(sums, {a0, a1, 0, 0}, b, 0);
}

inline void multiply_add_bytes(int32_t (&sums)[4], uint4 a, uint32_t b0, uint32_t b1) {
  using Operands = std::array<std::array<int8_t, 4>, 6>;
  const auto all = emulator::exchange(std::bit_cast<Operands>(std::array{a.x, a.y, a.z, a.w, b0, b1}));
  const unsigned t = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 8; ++k) {
      const auto left = all[t / 4 * 4 + k % 4][i / 2 + k / 4 * 2];
      const auto right = all[(2 * (t % 4) + i % 2) * 4 + k % 4][4 + k / 4];
      for (int byte = 0; byte < 4; ++byte) sums[i] += left[byte] * right[byte];
    }
  }
}

inline uint32_t pack_bf16(float low, float high) { return to_bf16(low).bits | uint32_t{to_bf16(high).bits} << 16; }

inline uint32_t multiply_bf16(uint32_t a, uint32_t b) {
  return pack_bf16(float_from_bits(a << 16) * float_from_bits(b << 16),
                   float_from_bits(a & 0xFFFF0000U) * float_from_bits(b & 0xFFFF0000U));
}

inline uint32_t multiply_add_bf16(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int shift) {
    const auto of = [&](uint32_t pair) { return float_from_bits(pair >> shift << 16); };
    return of(a) * of(b) + of(c);  // the kernels' sums are exact in fp32, so this rounds once
  };
  return pack_bf16(half(0), half(16));
}

inline uint32_t both_halves(uint32_t pair, int half) { return (pair >> (16 * half) & 0xFFFF) * 0x10001; }

inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t bytes = __byte_perm(low, high, selector);
  for (int i = 0; i < 4; ++i) {
    const uint32_t byte = 0xFFU << 8 * i;
    if ((selector >> 4 * i & 8) != 0) bytes = (bytes >> 8 * i & 0x80) != 0 ? bytes | byte : bytes & ~byte;
  }
  return bytes;
}

inline uint32_t mask_and_set(uint32_t value, uint32_t mask, uint32_t bits) { return (value & mask) | bits; }

inline float hardware_exp2(float x) { return exp2f(x); }
inline float hardware_reciprocal(float x) { return 1 / x; }

inline float2 hardware_cosine_sine(float angle) { return {cosf(angle), sinf(angle)}; }

}  // namespace lockstep::cuda
