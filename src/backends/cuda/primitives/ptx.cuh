// A named wrapper for each PTX instruction that every supported GPU has, or can do without.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace lockstep::cuda {

// Aligned to 1,024 bytes where the kernel has no static shared memory, and else to 16.
template <typename T = unsigned char>
__device__ inline T* dynamic_shared() {
  extern __shared__ __align__(1024) unsigned char dynamic_shared_bytes[];
  return reinterpret_cast<T*>(dynamic_shared_bytes);
}

using SharedAddress = uint32_t;

__device__ inline SharedAddress shared_address(const void* shared) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
}

#if __CUDA_ARCH__ >= 900
constexpr bool kStartsEarly = true;  // a kernel can, beside the one before it
#else
constexpr bool kStartsEarly = false;
#endif

#if __CUDA_ARCH__ / 100 == 10
constexpr bool kIsDatacentreBlackwell = true;  // some kernels need other choices there, or they spill
#else
constexpr bool kIsDatacentreBlackwell = false;
#endif

__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// No instruction: it tells the emulator that this thread returns without waiting on purpose.
__device__ inline void forgo_previous_kernel() {}

__device__ inline void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ inline uint64_t clock_nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Waits for `threads` threads, whole warps, at barrier `id` (1 to 15).
__device__ inline void sync_group(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Reads data that is used once and that no running kernel writes. It keeps its place among the other wrappers.
__device__ inline uint4 load_streaming(const uint4* global) {
  uint4 v;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(global));
  return v;
}

__device__ inline void prefetch_to_l2(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// One thread asks for a multiple of 16 bytes. Before Hopper, nothing happens.
__device__ inline void prefetch_range_to_l2([[maybe_unused]] const void* global, [[maybe_unused]] uint32_t size_bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(size_bytes));
#endif
}

// Copies 16 bytes, or writes 16 zeros and reads nothing if not `present`.
__device__ inline void copy_async(SharedAddress to, const void* global, bool present = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(global), "r"(present ? 16 : 0)
               : "memory");
}
__device__ inline void copy_async(void* shared, const void* global, bool present = true) {
  copy_async(shared_address(shared), global, present);
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `Pending` of this thread's committed groups are unfinished.
template <int Pending>
__device__ inline void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// From Hopper on: the copy engine takes what this warp has written to shared memory to global memory, while the warp
// goes on. The warp calls `wait_for_bulk_stores` before it writes there again, and before it returns.
__device__ inline void store_bulk([[maybe_unused]] void* global, [[maybe_unused]] const void* shared,
                                  [[maybe_unused]] uint32_t size_bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncwarp();
  if (threadIdx.x % 32 != 0) return;
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(global), "r"(shared_address(shared)),
               "r"(size_bytes)
               : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
#endif
}

__device__ inline void wait_for_bulk_stores() {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  __syncwarp();
#endif
}

// Four 8 x 8 matrices of 16-bit values. Thread t names row t % 8 of matrix t / 8, and gets of each matrix the
// columns 2 (t % 4) and 2 (t % 4) + 1 of row t / 4.
__device__ inline void load_matrices(uint32_t (&out)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(row)
               : "memory");
}
__device__ inline void load_matrices(uint32_t (&out)[4], const void* shared_row) {
  load_matrices(out, shared_address(shared_row));
}

// The same, but thread t gets the rows 2 (t % 4) and 2 (t % 4) + 1 of column t / 4.
__device__ inline void load_matrices_transposed(uint32_t (&out)[4], const void* shared_row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(shared_address(shared_row))
               : "memory");
}

// sums (16 x 8) += a (16 x 16) * b (16 x 8), in bf16 with fp32 sums. With g = t / 4 and c = 2 (t % 4), thread t holds
//   a:    (g, c..c+1), (g + 8, c..c+1), (g, c+8..c+9), (g + 8, c+8..c+9)
//   b:    (c..c+1, g), (c+8..c+9, g)
//   sums: (g, c), (g, c + 1), (g + 8, c), (g + 8, c + 1)
__device__ inline void multiply_add(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The same for the first eight columns alone.
__device__ inline void multiply_add_eight(float (&sums)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a0), "r"(a1), "r"(b));
}

// The same for 32 columns of signed bytes, with exact sums. With c = 4 (t % 4), thread t holds
//   a:    (g, c..c+3), (g + 8, c..c+3), (g, c+16..c+19), (g + 8, c+16..c+19)
//   b:    (c..c+3, g), (c+16..c+19, g)
__device__ inline void multiply_add_bytes(int32_t (&sums)[4], uint4 a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// Two values rounded to bf16, `low` in the low half.
__device__ inline uint32_t pack_bf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Both halves' products, rounded to bf16. Subnormal inputs count in full.
__device__ inline uint32_t multiply_bf16(uint32_t a, uint32_t b) {
  uint32_t product;
#if __CUDA_ARCH__ >= 900
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
#else
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000U));
#endif
  return product;
}

__device__ inline uint32_t multiply_add_bf16(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t sum;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(c));
  return sum;
}

// The low (0) or high (1) half in both halves. Written so, it costs nothing as an operand of `multiply_bf16`.
__device__ inline uint32_t both_halves(uint32_t pair, int half) {
  uint32_t twice;
  if (half == 0)
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low};}" : "=r"(twice) : "r"(pair));
  else
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high};}" : "=r"(twice) : "r"(pair));
  return twice;
}

// As __byte_perm, but a nibble of the selector with its highest bit set fills the byte with the sign of the one it
// names.
__device__ inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
  return bytes;
}

// (value & mask) | bits, in one instruction even where both are constants.
__device__ inline uint32_t mask_and_set(uint32_t value, uint32_t mask, uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
  return result;
}

// Within 2 and 1 units in the last place; subnormals count as zero.
__device__ inline float hardware_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ inline float hardware_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// The cosine and the sine, within 2^-20 for an angle between -pi and pi.
__device__ inline float2 hardware_cosine_sine(float angle) { return {__cosf(angle), __sinf(angle)}; }

}  // namespace lockstep::cuda
