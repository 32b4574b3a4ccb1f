// Part of simd.cpp: what one multiply-add of a matrix product takes from each lane.
//
// A term is one column in fp32, or with AVX-512's bf16 dot product two neighbouring columns in bf16, which hold every
// decoded weight exactly. That instruction reads subnormals as zero, so a target that has it uses it for every count of
// inputs.

HWY_BEFORE_NAMESPACE();
namespace lockstep::HWY_NAMESPACE {

template <typename Codes, int Index>
HWY_INLINE Wide decode_column(const uint32_t* unit, const float* scales) {
  const Wide weights = Codes::template decode<Index>(unit);
  return Codes::kFoldedColumns > 0 ? hn::Mul(weights, hn::Load(kWide, scales)) : weights;
}

#if HWY_TARGET == HWY_AVX3_DL

constexpr int kTermColumns = 2;
using DecodedCodes = Bf16Codes;

// Highway's target does not allow the intrinsic.
HWY_INLINE Wide add_term(Wide input, Wide weights, Wide sum) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(weights.raw), "v"(input.raw));
  return sum;
}

// Codes `First` and `First + 1` as bf16. One step brings each to the foot of its half, and one looks both up.
template <int Bits, int First>
HWY_INLINE Wide look_up_pair(const uint32_t* unit) {
  alignas(64) static constexpr auto kValues = [] {
    std::array<uint16_t, 32> values{};
    for (int code = 0; code < 32; ++code) {
      values[code] = std::bit_cast<uint32_t>(static_cast<float>(code % (1 << Bits))) >> 16;
    }
    return values;
  }();
  constexpr int64_t kLaneShifts = First * Bits | (First + 1) * Bits << 16;
  const __m512i shifts = _mm512_set1_epi64(kLaneShifts | (kLaneShifts + 0x200020) << 32);
  const __m512i codes = _mm512_multishift_epi64_epi8(shifts, load_word(unit).raw);
  return Wide{_mm512_castsi512_ps(_mm512_permutexvar_epi16(codes, _mm512_load_si512(kValues.data())))};
}

template <typename Codes, int Index>
HWY_INLINE Wide decode_term(const uint32_t* unit, const float* scales) {
  if constexpr (std::is_same_v<Codes, Bf16Codes>) {
    return hn::BitCast(kWide, load_word(unit));
  } else if constexpr (std::is_same_v<Codes, AffineCodes<2>> || std::is_same_v<Codes, AffineCodes<4>>) {
    return look_up_pair<32 / Codes::kCodes, 2 * Index>(unit);
  } else {
    constexpr __mmask64 kLowHalves = 0x3333333333333333;
    const __m512i high_halves = _mm512_set4_epi32(0x0F0E, 0x0B0A, 0x0706, 0x0302);
    const __m512i even = _mm512_castps_si512(decode_column<Codes, 2 * Index>(unit, scales).raw);
    const __m512i odd = _mm512_castps_si512(decode_column<Codes, 2 * Index + 1>(unit, scales).raw);
    return Wide{_mm512_castsi512_ps(_mm512_mask_shuffle_epi8(odd, kLowHalves, even, high_halves))};
  }
}

// Zeros follow, up to a multiple of 32 columns.
HWY_INLINE void store_terms(const Bf16* in, int columns, float* terms) {
  const hn::ScalableTag<uint16_t> halves;
  for (int at = 0; at < columns; at += 32) {
    const auto values = hn::MaskedLoad(hn::FirstN(halves, std::min(32, columns - at)), halves, &in[at].bits);
    hn::StoreU(hn::BitCast(kWide, values), kWide, terms + at / kTermColumns);
  }
}

#else

constexpr int kTermColumns = 1;
using DecodedCodes = Fp32Codes;

HWY_INLINE Wide add_term(Wide input, Wide weights, Wide sum) { return hn::MulAdd(input, weights, sum); }

template <typename Codes, int Index>
HWY_INLINE Wide decode_term(const uint32_t* unit, const float* scales) {
  return decode_column<Codes, Index>(unit, scales);
}

HWY_INLINE void store_terms(const Bf16* in, int columns, float* terms) {
  widen(in, columns, terms);
  std::fill(terms + columns, terms + round_up(columns, 32), 0.0F);
}

#endif

}  // namespace lockstep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
