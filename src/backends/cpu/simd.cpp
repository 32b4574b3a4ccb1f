// Highway includes this file once for each instruction set. No sum here changes its order with the tile it falls in.
#include "backends/cpu/simd.h"

#include <algorithm>
#include <array>

#include "backends/cpu/formats.h"

// Each target costs build time. These add little, or have vectors of no fixed size.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lockstep::HWY_NAMESPACE {
namespace {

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

// A tile of sums fills twelve registers.
constexpr int kTileVectors = std::min(4, kPanelRows / kWideLanes);
constexpr int kTileInputs = 12 / kTileVectors;
constexpr int kChunkColumns = 64;  // of a panel, decoded at a time: 8 KiB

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

template <int ExponentBits, int MantissaBits>
void decode_scaled(const Panel& panel, int first_column, int columns, float* HWY_RESTRICT out) {
  constexpr int kCodeBits = 1 + ExponentBits + MantissaBits;
  constexpr int kWordCodes = 32 / kCodeBits;
  constexpr int kGroup = 4 * kCodeBits;  // columns that share a scale
  const float* scale_values = scale_table(panel.format).data();
  const uint32_t* words = panel.words + first_column / kWordCodes * kPanelRows;
  const uint8_t* scale_codes = panel.scales + first_column / kGroup * kPanelRows;
  for (int group = 0; group < columns / kGroup; ++group) {
    alignas(64) float scales[kPanelRows];
    for (float& scale : scales) scale = scale_values[*scale_codes++];
    for (int word = 0; word < kGroup / kWordCodes; ++word, words += kPanelRows, out += kWordCodes * kPanelRows) {
      for (int row = 0; row < kPanelRows; row += kWideLanes) {
        WideBits codes = hn::Load(kWideBits, words + row);
        const Wide scale = hn::Load(kWide, scales + row);
        for (int code = kWordCodes - 1; code >= 0; --code, codes = hn::ShiftLeft<kCodeBits>(codes)) {
          const Wide value = decode_small_float<ExponentBits, MantissaBits>(codes);
          hn::Store(hn::Mul(value, scale), kWide, out + code * kPanelRows + row);
        }
      }
    }
  }
}

void decode_bf16(const Panel& panel, int first_column, int columns, float* HWY_RESTRICT out) {
  constexpr int kPrefetchWords = kChunkColumns / 2 * kPanelRows;  // the next chunk arrives while this one is used
  const uint32_t* words = panel.words + first_column / 2 * kPanelRows;
  for (int column = 0; column < columns; column += 2, words += kPanelRows, out += 2 * kPanelRows) {
    __builtin_prefetch(words + kPrefetchWords);
    __builtin_prefetch(words + kPrefetchWords + kPanelRows / 2);
    for (int row = 0; row < kPanelRows; row += kWideLanes) {
      const WideBits pair = hn::Load(kWideBits, words + row);
      hn::Store(hn::BitCast(kWide, hn::ShiftLeft<16>(pair)), kWide, out + row);
      hn::Store(hn::BitCast(kWide, hn::And(pair, hn::Set(kWideBits, 0xFFFF0000U))), kWide, out + kPanelRows + row);
    }
  }
}

// Takes the inputs `Inputs` at a time, and hands what is left to the next smaller tile.
template <int Inputs>
void multiply_chunk(const float* weights, int first_column, int columns, const float* const* in, int count,
                    float* sums) {
  for (; count >= Inputs; count -= Inputs, in += Inputs, sums += Inputs * kPanelRows) {
    for (int row = 0; row < kPanelRows; row += kTileVectors * kWideLanes) {
      Wide tile[Inputs * kTileVectors];
      const auto sum_at = [&](int t) {
        return sums + t / kTileVectors * kPanelRows + row + t % kTileVectors * kWideLanes;
      };
#pragma GCC unroll 12
      for (int t = 0; t < Inputs * kTileVectors; ++t) tile[t] = hn::LoadU(kWide, sum_at(t));
      for (int64_t column = 0; column < columns; ++column) {
#pragma GCC unroll 4
        for (int v = 0; v < kTileVectors; ++v) {
          const Wide weight = hn::Load(kWide, weights + column * kPanelRows + row + v * kWideLanes);
#pragma GCC unroll 6
          for (int i = 0; i < Inputs; ++i) {
            Wide& sum = tile[i * kTileVectors + v];
            sum = hn::MulAdd(hn::Set(kWide, (in[i] + first_column)[column]), weight, sum);
          }
        }
      }
#pragma GCC unroll 12
      for (int t = 0; t < Inputs * kTileVectors; ++t) hn::StoreU(tile[t], kWide, sum_at(t));
    }
  }
  if constexpr (Inputs > 1) multiply_chunk<Inputs - 1>(weights, first_column, columns, in, count, sums);
}

void multiply_panel(const Panel& panel, int columns, const float* const* in, int count, float* sums) {
  alignas(64) float weights[kChunkColumns * kPanelRows];
  std::fill_n(sums, count * kPanelRows, 0.0F);
  for (int first = 0; first < columns; first += kChunkColumns) {
    const int chunk = std::min(kChunkColumns, columns - first);
    if (panel.format == WeightFormat::kNvfp4) {
      decode_scaled<2, 1>(panel, first, chunk, weights);
    } else if (panel.format == WeightFormat::kMxfp8) {
      decode_scaled<4, 3>(panel, first, chunk, weights);
    } else {
      decode_bf16(panel, first, chunk, weights);
    }
    multiply_chunk<kTileInputs>(weights, first, chunk, in, count, sums);
  }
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

HWY_INLINE float total_of(Narrow parts) { return hn::GetLane(hn::SumOfLanes(kNarrow, parts)); }

float dot(const float* left, const float* right, int count) {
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
void add_scaled(const Bf16* HWY_RESTRICT added, float factor, int count, Bf16* HWY_RESTRICT values) {
  for (int at = 0; at < count; ++at) {
    values[at].bits = to_bf16(__builtin_fmaf(factor, to_float(added[at]), to_float(values[at]))).bits;
  }
}

void delta_step(const DeltaStep& step, int key_width, float* HWY_RESTRICT state, float* HWY_RESTRICT out) {
  const Wide decay = hn::Set(kWide, step.decay);
  for (int first = 0; first < kStateTileColumns; first += kTileVectors * kWideLanes) {
    Wide change[kTileVectors];
    Wide read[kTileVectors];
    for (int v = 0; v < kTileVectors; ++v) change[v] = read[v] = hn::Zero(kWide);
    for (int64_t key = 0; key < key_width; ++key) {
      for (int v = 0; v < kTileVectors; ++v) {
        const Wide cell = hn::LoadU(kWide, state + key * kStateTileColumns + first + v * kWideLanes);
        change[v] = hn::MulAdd(cell, hn::Set(kWide, step.key[key]), change[v]);
      }
    }
    for (int v = 0; v < kTileVectors; ++v) {
      const Wide missing = hn::NegMulAdd(decay, change[v], hn::LoadU(kWide, step.value + first + v * kWideLanes));
      change[v] = hn::Mul(missing, hn::Set(kWide, step.strength));
    }
    for (int64_t key = 0; key < key_width; ++key) {
      const Wide key_value = hn::Set(kWide, step.key[key]);
      const Wide query_value = hn::Set(kWide, step.query[key]);
      for (int v = 0; v < kTileVectors; ++v) {
        float* at = state + key * kStateTileColumns + first + v * kWideLanes;
        const Wide cell = hn::MulAdd(key_value, change[v], hn::Mul(hn::LoadU(kWide, at), decay));
        hn::StoreU(cell, kWide, at);
        read[v] = hn::MulAdd(cell, query_value, read[v]);
      }
    }
    for (int v = 0; v < kTileVectors; ++v) hn::StoreU(read[v], kWide, out + first + v * kWideLanes);
  }
}

HWY_INLINE Narrow load_bf16(const Bf16* values) {
  const hn::Rebind<uint16_t, decltype(kNarrow)> halves;
  const hn::RebindToUnsigned<decltype(kNarrow)> words;
  return hn::BitCast(kNarrow, hn::ShiftLeft<16>(hn::PromoteTo(words, hn::LoadU(halves, &values->bits))));
}

template <int Heads>
void score_keys(const float* queries, int heads, int width, const Bf16* const* keys, int count, float* scores) {
  constexpr int kKeys = 4;
  for (; heads >= Heads; heads -= Heads, queries += Heads * width, scores += Heads * count) {
    for (int first = 0; first < count; first += kKeys) {
      const Bf16* own[kKeys];
      for (int k = 0; k < kKeys; ++k) own[k] = keys[std::min(first + k, count - 1)];
      Narrow tile[Heads * kKeys];
      for (Narrow& sum : tile) sum = hn::Zero(kNarrow);
      for (int64_t at = 0; at < width; at += kNarrowLanes) {
#pragma GCC unroll 4
        for (int k = 0; k < kKeys; ++k) {
          const Narrow key = load_bf16(own[k] + at);
          for (int h = 0; h < Heads; ++h) {
            tile[h * kKeys + k] = hn::MulAdd(hn::LoadU(kNarrow, queries + h * width + at), key, tile[h * kKeys + k]);
          }
        }
      }
#pragma GCC unroll 12
      for (int t = 0; t < Heads * kKeys; ++t) {
        scores[t / kKeys * count + std::min(first + t % kKeys, count - 1)] = total_of(tile[t]);
      }
    }
  }
  if constexpr (Heads > 1) score_keys<Heads - 1>(queries, heads, width, keys, count, scores);
}

template <int Heads, int Vectors>
HWY_INLINE void add_value_tile(const float* weights, int width, const Bf16* const* keys, int offset, int count,
                               float* out) {
  Narrow tile[Heads * Vectors];
  const auto out_at = [&](int t) { return out + t / Vectors * width + t % Vectors * kNarrowLanes; };
#pragma GCC unroll 12
  for (int t = 0; t < Heads * Vectors; ++t) tile[t] = hn::LoadU(kNarrow, out_at(t));
  for (int64_t key = 0; key < count; ++key) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      const Narrow value = load_bf16(keys[key] + offset + v * kNarrowLanes);
      for (int h = 0; h < Heads; ++h) {
        tile[h * Vectors + v] = hn::MulAdd(hn::Set(kNarrow, weights[h * count + key]), value, tile[h * Vectors + v]);
      }
    }
  }
#pragma GCC unroll 12
  for (int t = 0; t < Heads * Vectors; ++t) hn::StoreU(tile[t], kNarrow, out_at(t));
}

template <int Heads>
void add_values(const float* weights, int heads, int width, const Bf16* const* keys, int value_offset, int count,
                float* out) {
  for (; heads >= Heads; heads -= Heads, weights += Heads * count, out += Heads * width) {
    int at = 0;
    for (; at + 4 * kNarrowLanes <= width; at += 4 * kNarrowLanes) {
      add_value_tile<Heads, 4>(weights, width, keys, value_offset + at, count, out + at);
    }
    for (; at < width; at += kNarrowLanes) {
      add_value_tile<Heads, 1>(weights, width, keys, value_offset + at, count, out + at);
    }
  }
  if constexpr (Heads > 1) add_values<Heads - 1>(weights, heads, width, keys, value_offset, count, out);
}

SimdKernels list_kernels() {
  return {hwy::TargetName(HWY_TARGET),
          multiply_panel,
          apply<exp_of>,
          apply<sigmoid_of>,
          dot,
          add_scaled,
          delta_step,
          score_keys<3>,
          add_values<3>};
}

}  // namespace
}  // namespace lockstep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep {

HWY_EXPORT(list_kernels);

const SimdKernels& simd() {
  static const SimdKernels kernels = HWY_DYNAMIC_DISPATCH(list_kernels)();
  return kernels;
}

}  // namespace lockstep
#endif
