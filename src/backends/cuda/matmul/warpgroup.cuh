// The tensor cores' work on one unit of a wide product: wgmma on Hopper, mma.sync elsewhere. Their bits are equal.
//
// The input lies in shared memory as 128 bytes a token, with chunk i of token t in place i ^ (t % 8).
#pragma once

#include "backends/cuda/matmul/unpack.cuh"
#include "backends/cuda/primitives/halves.cuh"

namespace lockstep::cuda {

// For each eight tokens, the sums as `multiply_add` holds them.
template <int Tokens>
struct WideSums {
  float at[Tokens / 8][4];
};

// Where one of a token's first eight chunks lies, in an input of two units as `start_steps` wants it.
__device__ inline SharedAddress chunk_of_two_units(SharedAddress input, unsigned token, unsigned chunk) {
  return input + token / 8 * 2048 + token % 8 * 128 + (chunk ^ token % 8) * 16;
}

// For the host, which does not see the architecture: whether Hopper's kernels have `kHasWarpgroups`.
#ifdef __CUDACC__
constexpr bool kHopperHasWarpgroups = true;
#else
constexpr bool kHopperHasWarpgroups = false;  // the emulator
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr bool kHasWarpgroups = true;

// The instruction names each of its sums, so each count of tokens extends the lists of the one before.
#define LOCKSTEP_EIGHT(j) "+f"(s.at[j][0]), "+f"(s.at[j][1]), "+f"(s.at[j][2]), "+f"(s.at[j][3])
#define LOCKSTEP_SUMS_16 LOCKSTEP_EIGHT(0), LOCKSTEP_EIGHT(1)
#define LOCKSTEP_SUMS_32 LOCKSTEP_SUMS_16, LOCKSTEP_EIGHT(2), LOCKSTEP_EIGHT(3)
#define LOCKSTEP_SUMS_48 LOCKSTEP_SUMS_32, LOCKSTEP_EIGHT(4), LOCKSTEP_EIGHT(5)
#define LOCKSTEP_SUMS_64 LOCKSTEP_SUMS_48, LOCKSTEP_EIGHT(6), LOCKSTEP_EIGHT(7)
#define LOCKSTEP_SUMS_72 LOCKSTEP_SUMS_64, LOCKSTEP_EIGHT(8)
#define LOCKSTEP_SUMS_80 LOCKSTEP_SUMS_72, LOCKSTEP_EIGHT(9)
#define LOCKSTEP_SUMS_88 LOCKSTEP_SUMS_80, LOCKSTEP_EIGHT(10)
#define LOCKSTEP_SUMS_96 LOCKSTEP_SUMS_88, LOCKSTEP_EIGHT(11)
#define LOCKSTEP_SUMS_112 LOCKSTEP_SUMS_96, LOCKSTEP_EIGHT(12), LOCKSTEP_EIGHT(13)
#define LOCKSTEP_SUMS_128 LOCKSTEP_SUMS_112, LOCKSTEP_EIGHT(14), LOCKSTEP_EIGHT(15)
#define LOCKSTEP_SUMS_144 LOCKSTEP_SUMS_128, LOCKSTEP_EIGHT(16), LOCKSTEP_EIGHT(17)
#define LOCKSTEP_SUMS_160 LOCKSTEP_SUMS_144, LOCKSTEP_EIGHT(18), LOCKSTEP_EIGHT(19)
#define LOCKSTEP_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define LOCKSTEP_NAMES_32 LOCKSTEP_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define LOCKSTEP_NAMES_48 LOCKSTEP_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define LOCKSTEP_NAMES_64 LOCKSTEP_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define LOCKSTEP_NAMES_72 LOCKSTEP_NAMES_64 ", %32, %33, %34, %35"
#define LOCKSTEP_NAMES_80 LOCKSTEP_NAMES_72 ", %36, %37, %38, %39"
#define LOCKSTEP_NAMES_88 LOCKSTEP_NAMES_80 ", %40, %41, %42, %43"
#define LOCKSTEP_NAMES_96 LOCKSTEP_NAMES_88 ", %44, %45, %46, %47"
#define LOCKSTEP_NAMES_112 LOCKSTEP_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define LOCKSTEP_NAMES_128 LOCKSTEP_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define LOCKSTEP_NAMES_144 LOCKSTEP_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define LOCKSTEP_NAMES_160 LOCKSTEP_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define LOCKSTEP_WGMMA_OF(types, tokens, operands, last)                                                    \
  asm volatile("{.reg .pred adds; setp.ne.b32 adds, " last ", 0; wgmma.mma_async.sync.aligned.m64n" #tokens \
               "k16.f32." types " {" LOCKSTEP_NAMES_##tokens "}, " operands ", adds, 1, 1, 0;}"             \
               : LOCKSTEP_SUMS_##tokens                                                                     \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(input), "r"(adds ? 1 : 0))
#define LOCKSTEP_WGMMA(tokens, operands, last)                                                    \
  if constexpr (Tokens == tokens && AreF16) LOCKSTEP_WGMMA_OF("f16.f16", tokens, operands, last); \
  if constexpr (Tokens == tokens && !AreF16) LOCKSTEP_WGMMA_OF("bf16.bf16", tokens, operands, last)

template <int Tokens, bool AreF16 = false, int Most>
__device__ inline void warpgroup_multiply_add(WideSums<Most>& s, const uint32_t (&a)[4], uint64_t input, bool adds) {
  static_assert(Tokens <= 160 && Tokens % (Tokens > 64 && Tokens < 96 ? 8 : 16) == 0);
  LOCKSTEP_WGMMA(16, "{%8, %9, %10, %11}, %12", "%13");
  LOCKSTEP_WGMMA(32, "{%16, %17, %18, %19}, %20", "%21");
  LOCKSTEP_WGMMA(48, "{%24, %25, %26, %27}, %28", "%29");
  LOCKSTEP_WGMMA(64, "{%32, %33, %34, %35}, %36", "%37");
  LOCKSTEP_WGMMA(72, "{%36, %37, %38, %39}, %40", "%41");
  LOCKSTEP_WGMMA(80, "{%40, %41, %42, %43}, %44", "%45");
  LOCKSTEP_WGMMA(88, "{%44, %45, %46, %47}, %48", "%49");
  LOCKSTEP_WGMMA(96, "{%48, %49, %50, %51}, %52", "%53");
  LOCKSTEP_WGMMA(112, "{%56, %57, %58, %59}, %60", "%61");
  LOCKSTEP_WGMMA(128, "{%64, %65, %66, %67}, %68", "%69");
  LOCKSTEP_WGMMA(144, "{%72, %73, %74, %75}, %76", "%77");
  LOCKSTEP_WGMMA(160, "{%80, %81, %82, %83}, %84", "%85");
}

// Keeps the compiler from moving uses of the sums across the instructions that start and await their updates.
template <int Tokens, int Most>
__device__ inline void pin(WideSums<Most>& sums) {
#pragma unroll
  for (int i = 0; i < Tokens / 2; ++i) asm volatile("" : "+f"(sums.at[i / 4][i % 4])::"memory");
}

// Between a thread's copies into the input and the barrier before its use.
__device__ inline void publish_input() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// For the first `Tokens` of the sums, which start from zero unless it `adds`.
template <int Tokens, int Most>
__device__ inline void start_unit(WideSums<Most>& sums, Fragments& weights, SharedAddress input, bool adds = true) {
  // Eight tokens are 1,024 bytes apart, swizzled over 128.
  constexpr uint64_t kLayout = 64ULL << 32 | 1ULL << 62;
  const uint32_t start = (input >> 4 & 0x3FFF) | 1U << 16;
  pin<Tokens>(sums);
#pragma unroll
  for (int i = 0; i < 16; ++i) asm volatile("" : "+r"(weights.at[i / 4][i % 4])::"memory");
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int step = 0; step < 4; ++step)
    warpgroup_multiply_add<Tokens>(sums, weights.at[step], kLayout | (start + 2 * step), adds || step > 0);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// `Steps` of a run of `Units`, from zero unless it `Adds`. In the input the units take turns, eight tokens at a time.
template <int Tokens, int Steps, int Units, bool Adds = false, bool AreF16 = false, int Most>
__device__ __forceinline__ void start_steps(WideSums<Most>& sums, uint32_t (*weights)[4], SharedAddress input,
                                            int first_step) {
  constexpr uint64_t kLayout = Units * 64ULL << 32 | 1ULL << 62;
  const uint32_t start = (input >> 4 & 0x3FFF) | 1U << 16;
  pin<Tokens>(sums);
#pragma unroll
  for (int i = 0; i < 4 * Steps; ++i) asm volatile("" : "+r"(weights[first_step + i / 4][i % 4])::"memory");
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int step = first_step; step < first_step + Steps; ++step) {
    warpgroup_multiply_add<Tokens, AreF16>(sums, weights[step], kLayout | (start + step / 4 * 64 + step % 4 * 2),
                                           Adds || step > first_step);
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the last `Running` units that were started.
template <int Tokens, int Running = 0, int Most>
__device__ inline void await_unit(WideSums<Most>& sums) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Running) : "memory");
  pin<Tokens>(sums);
}

#else

constexpr bool kHasWarpgroups = false;

__device__ inline void publish_input() {}

template <int Tokens>
__device__ inline void start_unit(WideSums<Tokens>& sums, Fragments& weights, SharedAddress input) {
  const int token = thread_in_warp() % 8;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const SharedAddress row = input + token * 128 + ((4 * half + thread_in_warp() / 8) ^ token) * 16;
#pragma unroll
    for (int eight = 0; eight < Tokens / 8; ++eight) {
      uint32_t tokens[4];
      load_matrices(tokens, row + eight * 1024);
      multiply_add(sums.at[eight], weights.at[2 * half], tokens[0], tokens[1]);
      multiply_add(sums.at[eight], weights.at[2 * half + 1], tokens[2], tokens[3]);
    }
  }
}

template <int Tokens, int Steps, int Units, bool Adds = false, bool AreF16 = false, int Most>
__device__ __forceinline__ void start_steps(WideSums<Most>& sums, uint32_t (*weights)[4], SharedAddress input,
                                            int first_step) {
  const int thread = thread_in_warp();
  const SharedAddress row = (input + (thread / 16 * 8 * Units + thread % 8) * 128) ^ (thread / 8 % 2 ^ thread % 8) * 16;
#pragma unroll
  for (int i = 0; i < Tokens / 2 && !Adds; ++i) sums.at[i / 4][i % 4] = 0;
#pragma unroll
  for (int step = first_step; step < first_step + Steps; ++step) {
#pragma unroll
    for (int eight = 0; eight < Tokens / 8; eight += 2) {
      uint32_t tokens[4];
      load_matrices(tokens, (row ^ step % 4 * 32) + (step / 4 + eight * Units) * 1024);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if constexpr (AreF16) multiply_add_halves(sums.at[eight + i], weights[step], tokens[2 * i], tokens[2 * i + 1]);
        if constexpr (!AreF16) multiply_add(sums.at[eight + i], weights[step], tokens[2 * i], tokens[2 * i + 1]);
      }
    }
  }
}

template <int Tokens, int Running = 0, int Most>
__device__ inline void await_unit(WideSums<Most>& /*sums*/) {}

#endif

// Each warpgroup of a kernel calls this at its start, and so has this many registers a thread, more or fewer than it
// was launched with. `Context::trades_registers` tells the host.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ != 900 && __CUDA_ARCH__ != 1200 && __CUDA_ARCH__ != 1210
constexpr bool kTradesRegisters = false;
#else
constexpr bool kTradesRegisters = true;
#endif

template <int Registers, int Launched>
__device__ inline void trade_registers() {
#ifdef __CUDA_ARCH__
  if constexpr (kTradesRegisters && Registers < Launched)
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
  if constexpr (kTradesRegisters && Registers > Launched)
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
#endif
}

}  // namespace lockstep::cuda
