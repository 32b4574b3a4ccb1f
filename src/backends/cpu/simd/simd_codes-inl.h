// Part of simd.cpp: the weight formats' decoders.
//
// Each takes a unit of kWords words from every lane, which hold kCodes columns, and `decode` gives one of those
// columns. A scale that leaves the weights exact is folded into them, kFoldedColumns at a time.

HWY_BEFORE_NAMESPACE();
namespace lockstep::HWY_NAMESPACE {

// A small float whose sign is bit 31 of `top`. Its subnormals are found without making a subnormal fp32, which some
// processors take a hundred cycles over: read as normal they give f, and their value 2f - least_normal is smaller.
template <int ExponentBits, int MantissaBits>
HWY_INLINE Wide decode_small_float(WideBits top) {
  constexpr uint32_t kBias = (1U << (ExponentBits - 1)) - 1;
  constexpr uint32_t kFields = ((1U << (ExponentBits + MantissaBits)) - 1) << (23 - MantissaBits);
  const WideBits fields = hn::And(hn::ShiftRight<8 - ExponentBits>(top), hn::Set(kWideBits, kFields));
  const Wide normal = hn::BitCast(kWide, hn::Add(fields, hn::Set(kWideBits, (127 - kBias) << 23)));
  const Wide subnormal = hn::MulSub(normal, hn::Set(kWide, 2.0F), hn::Set(kWide, 2.0F / (1U << kBias)));
  return hn::CopySignToAbs(hn::Min(normal, subnormal), hn::BitCast(kWide, top));
}

HWY_INLINE WideBits load_word(const uint32_t* unit, int word = 0) {
  return hn::Load(kWideBits, unit + word * kPanelRows);
}

// Code `Index` of a little-endian stream, under arbitrary higher bits.
template <int Bits, int Index>
HWY_INLINE WideBits low_code(const uint32_t* unit) {
  constexpr int kShift = Index * Bits % 32;
  const WideBits low = hn::ShiftRight<kShift>(load_word(unit, Index * Bits / 32));
  if constexpr (kShift + Bits <= 32) {
    return low;
  } else {
    return hn::Or(low, hn::ShiftLeft<32 - kShift>(load_word(unit, Index * Bits / 32 + 1)));
  }
}

#if HWY_TARGET <= HWY_AVX3
// One permute masks and converts: it reads only the low four bits of each lane.
HWY_INLINE Wide look_up_nibble(WideBits code, Wide table) { return Wide{_mm512_permutexvar_ps(code.raw, table.raw)}; }
#endif

template <int Words, int Codes, int FoldedColumns = 0>
struct CodeUnit {
  static constexpr int kWords = Words;
  static constexpr int kCodes = Codes;
  static constexpr int kFoldedColumns = FoldedColumns;
};

// A chunk that was decoded before.
struct Fp32Codes : CodeUnit<2, 2> {
  template <int Index>
  static HWY_INLINE Wide decode(const uint32_t* unit) {
    return hn::BitCast(kWide, load_word(unit, Index));
  }
};

struct Bf16Codes : CodeUnit<1, 2> {
  template <int Index>
  static HWY_INLINE Wide decode(const uint32_t* unit) {
    const WideBits word = load_word(unit);
    return hn::BitCast(kWide, Index == 0 ? hn::ShiftLeft<16>(word) : hn::And(word, hn::Set(kWideBits, 0xFFFF0000U)));
  }
};

template <int FoldedColumns>
struct E4m3Codes : CodeUnit<1, 4, FoldedColumns> {
  template <int Index>
  static HWY_INLINE Wide decode(const uint32_t* unit) {
    return decode_small_float<4, 3>(hn::ShiftLeft<24 - 8 * Index>(load_word(unit)));
  }
};

struct Nvfp4Codes : CodeUnit<1, 8, 16> {
  // What `decode` leaves for the scale to apply.
  static constexpr float kFactor = HWY_TARGET <= HWY_AVX3 || HWY_TARGET == HWY_SCALAR ? 1 : 0x1p-25F;

  template <int Index>
  static HWY_INLINE Wide decode(const uint32_t* unit) {
#if HWY_TARGET <= HWY_AVX3
    alignas(64) static constexpr float kValues[] = {0, .5F, 1, 1.5F, 2, 3, 4, 6, 0, -.5F, -1, -1.5F, -2, -3, -4, -6};
    return look_up_nibble(low_code<4, Index>(unit), hn::Load(kWide, kValues));
#elif HWY_TARGET == HWY_SCALAR
    return decode_small_float<2, 1>(hn::ShiftLeft<28 - 4 * Index>(load_word(unit)));
#else
    // Twice a code's value is a small integer, which a byte shuffle finds for four columns at once.
    alignas(16) static constexpr int8_t kDoubled[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    const auto table = hn::LoadDup128(hn::Repartition<int8_t, decltype(kWide)>(), kDoubled);
    const WideBits nibbles = hn::And(low_code<4, Index % 2>(unit), hn::Set(kWideBits, 0x0F0F0F0F));
    WideBits top = hn::ShiftLeft<24 - Index / 2 * 8>(WideBits{hn::TableLookupBytes(table, nibbles)});
    if (Index > 1) top = hn::And(top, hn::Set(kWideBits, 0xFF000000U));
    return hn::ConvertTo(kWide, hn::BitCast(hn::RebindToSigned<decltype(kWide)>(), top));
#endif
  }
};

template <int Bits>
struct AffineCodes : CodeUnit<Bits / std::gcd(Bits, 32), 32 / std::gcd(Bits, 32)> {
  template <int Index>
  static HWY_INLINE Wide decode(const uint32_t* unit) {
    const hn::RebindToSigned<decltype(kWide)> integers;
    const auto value_of = [&](WideBits code) HWY_ATTR { return hn::ConvertTo(kWide, hn::BitCast(integers, code)); };
    const WideBits mask = hn::Set(kWideBits, (1U << Bits) - 1);
    const WideBits code = low_code<Bits, Index>(unit);
#if HWY_TARGET <= HWY_AVX3
    if (Bits <= 4) {
      alignas(64) static constexpr uint32_t kNibbles[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
      return look_up_nibble(code, value_of(hn::And(hn::Load(kWideBits, kNibbles), mask)));
    }
#endif
    return value_of((Index + 1) * Bits % 32 == 0 ? code : hn::And(code, mask));
  }
};

HWY_INLINE Wide load_scales(const PanelLayout& layout, const std::byte* stored) {
  if (layout.scale_bytes == 4) return hn::LoadU(kWide, reinterpret_cast<const float*>(stored));
  if (layout.scale_bytes == 2) {
    if (layout.scale_type == ScaleType::kBf16) return load_bf16(kWide, reinterpret_cast<const Bf16*>(stored));
    const hn::Rebind<hwy::float16_t, decltype(kWide)> halves;
    return hn::PromoteTo(kWide, hn::LoadU(halves, reinterpret_cast<const hwy::float16_t*>(stored)));
  }
  const hn::Rebind<uint8_t, decltype(kWide)> bytes;
  const WideBits code = hn::PromoteTo(kWideBits, hn::LoadU(bytes, reinterpret_cast<const uint8_t*>(stored)));
  if (layout.format != WeightFormat::kNvfp4) {
    const Wide power = hn::BitCast(kWide, hn::ShiftLeft<23>(code));
    const Wide least = hn::Set(kWide, 0x1p-127F);
    // 255 gives NaN, from infinity less itself.
    const Wide scale = hn::IfThenElse(hn::Lt(power, least), least, hn::Add(power, hn::Sub(power, power)));
    return layout.format == WeightFormat::kMxfp4 ? hn::Mul(scale, hn::Set(kWide, Nvfp4Codes::kFactor)) : scale;
  }
  const WideBits ones = hn::Set(kWideBits, 0x7F);
  const WideBits nan = hn::VecFromMask(kWideBits, hn::Eq(hn::And(code, ones), ones));
  const Wide scale = decode_small_float<4, 3>(hn::ShiftLeft<24>(code));
  return hn::Or(hn::Mul(scale, hn::Set(kWide, Nvfp4Codes::kFactor)), hn::BitCast(kWide, nan));
}

}  // namespace lockstep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
