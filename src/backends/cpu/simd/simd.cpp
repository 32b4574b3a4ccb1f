// Highway includes this file once for each instruction set, and with it the parts below, which so have no guards.
#include "backends/cpu/simd/simd.h"

#include <algorithm>
#include <array>
#include <bit>
#include <climits>
#include <cmath>
#include <numeric>
#include <span>
#include <type_traits>
#include <utility>

#include "backends/cpu/weights/trellis_part.h"
#include "checkpoint/blocks/blocks.h"

// Each target costs build time. These add little, or have vectors of no fixed size. Every release of Highway adds some
// ahead of AVX3_DL and of NEON, in lower bits, and one of those would be chosen in their place.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_RVV | (HWY_AVX3_DL - 1) | (HWY_NEON - (2 << HWY_HIGHEST_TARGET_BIT_X86)))
// Highway has no target with AVX-512's bf16 instructions. This one stands for it, and runs only where they pay.
#define HWY_WANT_AVX3_DL
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

// Each part builds on those before it.
// clang-format off
#include "backends/cpu/simd/simd_vectors-inl.h"
#include "backends/cpu/simd/simd_codes-inl.h"
#include "backends/cpu/simd/simd_terms-inl.h"
#include "backends/cpu/simd/simd_strips-inl.h"
#include "backends/cpu/simd/simd_products-inl.h"
#include "backends/cpu/simd/simd_trellis-inl.h"
#include "backends/cpu/simd/simd_attention-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace lockstep::HWY_NAMESPACE {
namespace {

SimdKernels list_kernels() {
  return {.target = kTermColumns == 2 ? "AVX3_BF16" : hwy::TargetName(HWY_TARGET),
          .pack_input = pack_input,
          .multiply_panel = multiply_panel,
          .multiply_trellis = multiply_trellis,
          .round_sums = round_sums,
          .widen = widen,
          .narrow = narrow,
          .exp = apply<exp_of>,
          .sigmoid = apply<sigmoid_of>,
          .weigh_logits = weigh_logits,
          .dot = dot,
          .add_scaled = add_scaled,
          .delta_step = delta_step,
          .score_keys = score_keys<3>,
          .weigh_span = weigh_span,
          .add_values = add_values<kRegisters / 5>};
}

}  // namespace
}  // namespace lockstep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep {
namespace {

HWY_EXPORT(list_kernels);

// AMD's Zen 5 runs the bf16 dot product as often as a multiply-add. Intel's has not been measured.
SimdKernels choose_kernels() {
#if HWY_ARCH_X86
  if (!__builtin_cpu_is("amd") || !__builtin_cpu_supports("avx512bf16")) hwy::DisableTargets(HWY_AVX3_DL);
#endif
  return HWY_DYNAMIC_DISPATCH(list_kernels)();
}

}  // namespace

const SimdKernels& simd() {
  static const SimdKernels kernels = choose_kernels();
  return kernels;
}

}  // namespace lockstep
#endif
