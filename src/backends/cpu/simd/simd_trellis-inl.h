// Part of simd.cpp: EXL3's tiles times some inputs. A lane owns a tile of outputs. Decoding limits it.

HWY_BEFORE_NAMESPACE();
namespace lockstep::HWY_NAMESPACE {

constexpr hn::RebindToUnsigned<decltype(kNarrow)> kNarrowBits;
using NarrowBits = hn::Vec<decltype(kNarrowBits)>;

// No value is subnormal in F16 unless it is exact there, so one rule rounds all.
template <bool AddsBytes>
HWY_INLINE Narrow decode_states(NarrowBits states, NarrowBits multiplier, NarrowBits addend) {
  const auto bits = [](uint32_t value) HWY_ATTR { return hn::Set(kNarrowBits, value); };
  const NarrowBits product = hn::Add(hn::Mul(states, multiplier), addend);
  Narrow exact;
  if constexpr (AddsBytes) {
    const NarrowBits two =
        hn::Add(hn::And(product, bits(0x00FF00FF)), hn::And(hn::ShiftRight<8>(product), bits(0x00FF00FF)));
    const NarrowBits sum = hn::ShiftRight<16>(hn::Add(two, hn::ShiftLeft<16>(two)));
    exact = hn::MulAdd(hn::ConvertTo(kNarrow, hn::BitCast(hn::RebindToSigned<decltype(kNarrow)>(), sum)),
                       hn::Set(kNarrow, 887 * 0x1p-17F), hn::Set(kNarrow, -452608 * 0x1p-17F));
  } else {
    const NarrowBits halves = hn::Xor(hn::And(product, bits(kHalvesMask)), bits(kHalvesFlips));
    const auto high_half = [&](NarrowBits pair) HWY_ATTR {
      const NarrowBits size = hn::Add(hn::ShiftRight<3>(hn::And(pair, bits(0x7FFF0000))), bits(112 << 23));
      return hn::BitCast(kNarrow, hn::Or(size, hn::And(pair, bits(0x80000000))));
    };
    exact = hn::Add(high_half(halves), high_half(hn::ShiftLeft<16>(halves)));
  }
  const NarrowBits own = hn::BitCast(kNarrowBits, exact);
  const NarrowBits half = hn::Add(hn::And(hn::ShiftRight<13>(own), bits(1)), bits(0xFFF));
  return hn::BitCast(kNarrow, hn::And(hn::Add(own, half), bits(0xFFFFE000)));
}

// Writes [column][row][tile].
template <bool AddsBytes>
void decode_tiles(TrellisForm form, const uint32_t* words, float* out) {
  const NarrowBits multiplier = hn::Set(kNarrowBits, kCodebookMultipliers[static_cast<int>(form.codebook)]);
  const NarrowBits addend = hn::Set(kNarrowBits, form.codebook == Codebook::k3inst ? k3instAddend : 0);
  for (int eight = 0; eight < 256; eight += 8) {
    float* first = out + (TrellisForm::column_of(eight) * 16 + TrellisForm::row_of(eight)) * kRunTiles;
#pragma GCC unroll 8
    for (int own = 0; own < 8; ++own) {
      const auto last = static_cast<unsigned>(form.end_bit(eight + own) - 1);
      const uint32_t* word = words + last / 32 * kRunTiles;
      const uint32_t* before = (last < 32 ? words + form.tile_words() * kRunTiles : word) - kRunTiles;
      float* to = first + (TrellisForm::column_of(own) * 16 + TrellisForm::row_of(own)) * kRunTiles;
      for (int tile = 0; tile < kRunTiles; tile += kNarrowLanes) {
        const NarrowBits low =
            hn::ShiftRightSame(hn::LoadU(kNarrowBits, word + tile), static_cast<int>(31 - last % 32));
        const NarrowBits high =
            hn::ShiftLeftSame(hn::ShiftLeft<1>(hn::LoadU(kNarrowBits, before + tile)), static_cast<int>(last % 32));
        const NarrowBits states = hn::And(hn::Or(low, high), hn::Set(kNarrowBits, 0xFFFF));
        hn::Store(decode_states<AddsBytes>(states, multiplier, addend), kNarrow, to + tile);
      }
    }
  }
}

inline void multiply_trellis(TrellisForm form, const uint32_t* square, const float* inputs, int count, float* sums) {
  constexpr int kVectors = 8;
  alignas(64) float weights[16 * kTurnedValues];
  for (int first = 0; first < kTurnedValues; first += 16, square += form.tile_words() * kRunTiles) {
    (form.codebook == Codebook::kMul1 ? decode_tiles<true> : decode_tiles<false>)(form, square, weights);
    for (int at = 0; at < count * kTurnedValues; at += kVectors * kNarrowLanes) {
      Narrow totals[kVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) totals[v] = hn::LoadU(kNarrow, sums + at + v * kNarrowLanes);
      for (int column = 0; column < 16; ++column) {
        const Narrow input = hn::Set(kNarrow, inputs[at / kTurnedValues * kTurnedValues + first + column]);
        const float* own = weights + column * kTurnedValues + at % kTurnedValues;
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v)
          totals[v] = hn::MulAdd(input, hn::Load(kNarrow, own + v * kNarrowLanes), totals[v]);
      }
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) hn::StoreU(totals[v], kNarrow, sums + at + v * kNarrowLanes);
    }
  }
}

}  // namespace lockstep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
