// Part of simd.cpp: vector types, and steps that take one element at a time.

HWY_BEFORE_NAMESPACE();
namespace lockstep::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::CappedTag<float, 16> kWide;
constexpr hn::RebindToUnsigned<decltype(kWide)> kWideBits;
constexpr int kWideLanes = hn::MaxLanes(kWide);
using Wide = hn::Vec<decltype(kWide)>;
using WideBits = hn::Vec<decltype(kWideBits)>;

// For widths that are only multiples of 8.
constexpr hn::CappedTag<float, 8> kNarrow;
constexpr int kNarrowLanes = hn::MaxLanes(kNarrow);
using Narrow = hn::Vec<decltype(kNarrow)>;

constexpr int kRegisters = HWY_TARGET <= HWY_AVX3 || HWY_ARCH_ARM_A64 ? 32 : 16;

template <typename Tag>
HWY_INLINE hn::Vec<Tag> load_bf16(Tag tag, const Bf16* values) {
  const hn::RebindToUnsigned<Tag> words;
  const auto halves = hn::LoadU(hn::Rebind<uint16_t, Tag>(), &values->bits);
  return hn::BitCast(tag, hn::ShiftLeft<16>(hn::PromoteTo(words, halves)));
}

// Rounds as to_bf16 does.
HWY_INLINE void store_bf16(Wide values, Bf16* out) {
  const WideBits bits = hn::BitCast(kWideBits, values);
  const WideBits half = hn::Add(hn::And(hn::ShiftRight<16>(bits), hn::Set(kWideBits, 1)), hn::Set(kWideBits, 0x7FFF));
  const WideBits rounded = hn::IfThenElse(hn::RebindMask(kWideBits, hn::Eq(values, values)),
                                          hn::ShiftRight<16>(hn::Add(bits, half)), hn::Set(kWideBits, 0x7FFF));
  const hn::Rebind<uint16_t, decltype(kWide)> halves;
  hn::StoreU(hn::DemoteTo(halves, hn::BitCast(hn::RebindToSigned<decltype(kWide)>(), rounded)), halves, &out->bits);
}

inline void widen(const Bf16* in, int count, float* out) {
  int at = 0;
  for (; at + kWideLanes <= count; at += kWideLanes) hn::StoreU(load_bf16(kWide, in + at), kWide, out + at);
  for (; at < count; ++at) out[at] = to_float(in[at]);
}

inline void narrow(const float* in, int count, Bf16* out) {
  int at = 0;
  for (; at + kWideLanes <= count; at += kWideLanes) store_bf16(hn::LoadU(kWide, in + at), out + at);
  for (; at < count; ++at) out[at] = to_bf16(in[at]);
}

// 0 under -87, and e^88 above 88.
HWY_INLINE Wide exp_of(Wide x) {
  const Wide most = hn::Set(kWide, 88.0F);
  x = hn::IfThenElse(hn::Gt(x, most), most, x);
  const Wide shifter = hn::Set(kWide, 0x1.8p23F + 127);  // leaves the biased exponent in the low bits
  const Wide shifted = hn::MulAdd(x, hn::Set(kWide, 1.44269504F), shifter);
  const Wide twos = hn::Sub(shifted, shifter);
  const Wide rest =
      hn::MulAdd(twos, hn::Set(kWide, 2.12194440e-4F), hn::MulAdd(twos, hn::Set(kWide, -0.693359375F), x));
  Wide series = hn::Set(kWide, 1.0F / 5040);
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = hn::MulAdd(series, rest, hn::Set(kWide, term));
  }
  const Wide power = hn::BitCast(kWide, hn::ShiftLeft<23>(hn::BitCast(kWideBits, shifted)));
  return hn::IfThenZeroElse(hn::Lt(x, hn::Set(kWide, -87.0F)), hn::Mul(series, power));
}

HWY_INLINE Wide sigmoid_of(Wide x) {
  const Wide one = hn::Set(kWide, 1.0F);
  return hn::Div(one, hn::Add(one, exp_of(hn::Neg(x))));
}

template <Wide (*Function)(Wide)>
void apply(float* values, int count) {
  for (; count >= kWideLanes; count -= kWideLanes, values += kWideLanes) {
    hn::StoreU(Function(hn::LoadU(kWide, values)), kWide, values);
  }
  if (count <= 0) return;
  float tail[kWideLanes] = {};
  std::copy_n(values, count, tail);
  hn::StoreU(Function(hn::LoadU(kWide, tail)), kWide, tail);
  std::copy_n(tail, count, values);
}

// Nothing is fused, since not every target can.
inline void weigh_logits(const float* logits, const LogitScale& scale, float* HWY_RESTRICT weights) {
  const auto all = [](float value) HWY_ATTR { return hn::Set(kWide, value); };
  const auto step = [](Wide a, Wide b, Wide c) HWY_ATTR { return hn::Add(hn::Mul(a, b), c); };
  for (int at = 0; at < kSampleBlock; at += kWideLanes) {
    const Wide logit = hn::LoadU(kWide, logits + at);
    const Wide x = step(hn::Sub(logit, all(scale.lead)), all(scale.scale), all(-scale.bar));
    const Wide shifted = hn::Add(x, all(0x1.8p23F));  // its low bits are the nearest integer
    const Wide r = hn::Mul(hn::Sub(x, hn::Sub(shifted, all(0x1.8p23F))), all(0.69314718F));
    const Wide r2 = hn::Mul(r, r);
    const Wide high = step(r2, step(r, all(1.0F / 5040), all(1.0F / 720)), step(r, all(1.0F / 120), all(1.0F / 24)));
    const Wide series = hn::Add(all(1), step(r2, step(r2, high, step(r, all(1.0F / 6), all(0.5F))), r));
    const WideBits exponent = hn::Add(hn::BitCast(kWideBits, shifted), hn::Set(kWideBits, 127));
    const Wide power = hn::BitCast(kWide, hn::ShiftLeft<23>(hn::And(exponent, hn::Set(kWideBits, 0xFF))));
    const auto dropped = hn::Or(hn::Lt(x, all(-100)), hn::Lt(logit, all(scale.least)));
    hn::StoreU(hn::IfThenZeroElse(dropped, hn::Mul(series, power)), kWide, weights + at);
  }
}

// On x86, the order of SumOfLanes differs between Highway's releases, and the bits would with it.
template <typename Vector>
HWY_INLINE float total_of(Vector parts) {
  using Tag = hn::DFromV<Vector>;
#if HWY_ARCH_X86 && HWY_TARGET != HWY_SCALAR
  if constexpr (hn::MaxLanes(Tag()) == 1) {
    return hn::GetLane(parts);
  } else {
    const hn::Half<Tag> half;
    return total_of(hn::Add(hn::LowerHalf(half, parts), hn::UpperHalf(half, parts)));
  }
#else
  return hn::GetLane(hn::SumOfLanes(Tag(), parts));
#endif
}

inline float dot(const float* left, const float* right, int count) {
  Narrow parts[4] = {hn::Zero(kNarrow), hn::Zero(kNarrow), hn::Zero(kNarrow), hn::Zero(kNarrow)};
  int at = 0;
  while (at + 4 * kNarrowLanes <= count) {
    for (Narrow& part : parts) {
      part = hn::MulAdd(hn::LoadU(kNarrow, left + at), hn::LoadU(kNarrow, right + at), part);
      at += kNarrowLanes;
    }
  }
  float total = total_of(hn::Add(hn::Add(parts[0], parts[1]), hn::Add(parts[2], parts[3])));
  for (; at < count; ++at) total += left[at] * right[at];
  return total;
}

// Here so that the compiler may use the target's own fused multiply-add.
inline void add_scaled(const Bf16* HWY_RESTRICT added, float factor, int count, Bf16* HWY_RESTRICT values) {
  for (int at = 0; at < count; ++at) {
    values[at].bits = to_bf16(__builtin_fmaf(factor, to_float(added[at]), to_float(values[at]))).bits;
  }
}

inline void delta_step(const DeltaStep& step, int key_width, float* HWY_RESTRICT state, float* HWY_RESTRICT out) {
  constexpr int kVectors = std::min(4, kStateTileColumns / kWideLanes);
  const Wide decay = hn::Set(kWide, step.decay);
  for (int first = 0; first < kStateTileColumns; first += kVectors * kWideLanes) {
    Wide change[kVectors];
    Wide read[kVectors];
    for (int v = 0; v < kVectors; ++v) change[v] = read[v] = hn::Zero(kWide);
    for (int64_t key = 0; key < key_width; ++key) {
      for (int v = 0; v < kVectors; ++v) {
        const Wide cell = hn::LoadU(kWide, state + key * kStateTileColumns + first + v * kWideLanes);
        change[v] = hn::MulAdd(cell, hn::Set(kWide, step.key[key]), change[v]);
      }
    }
    for (int v = 0; v < kVectors; ++v) {
      const Wide missing = hn::NegMulAdd(decay, change[v], hn::LoadU(kWide, step.value + first + v * kWideLanes));
      change[v] = hn::Mul(missing, hn::Set(kWide, step.strength));
    }
    for (int64_t key = 0; key < key_width; ++key) {
      const Wide key_value = hn::Set(kWide, step.key[key]);
      const Wide query_value = hn::Set(kWide, step.query[key]);
      for (int v = 0; v < kVectors; ++v) {
        float* at = state + key * kStateTileColumns + first + v * kWideLanes;
        const Wide cell = hn::MulAdd(key_value, change[v], hn::Mul(hn::LoadU(kWide, at), decay));
        hn::StoreU(cell, kWide, at);
        read[v] = hn::MulAdd(cell, query_value, read[v]);
      }
    }
    for (int v = 0; v < kVectors; ++v) hn::StoreU(read[v], kWide, out + first + v * kWideLanes);
  }
}

}  // namespace lockstep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
