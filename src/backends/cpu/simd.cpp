// Highway includes this file once for each instruction set. No sum here changes its order with the tile it falls in.
#include "backends/cpu/simd.h"

#include <algorithm>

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
constexpr int kChunkColumns = 128;  // of a panel, decoded at a time: 16 KiB
constexpr int kPrefetchBytes = 2048;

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

// Each of these turns a word of every lane into kCodes columns of weights. kGroupWords words share a scale.
struct Bf16Codes {
  static constexpr int kCodes = 2;
  static constexpr int kGroupWords = 1;
  static constexpr bool kScaled = false;

  static HWY_INLINE void decode(WideBits word, Wide /*scale*/, Wide* weights) {
    weights[0] = hn::BitCast(kWide, hn::ShiftLeft<16>(word));
    weights[1] = hn::BitCast(kWide, hn::And(word, hn::Set(kWideBits, 0xFFFF0000U)));
  }
};

struct Mxfp8Codes {
  static constexpr int kCodes = 4;
  static constexpr int kGroupWords = 8;
  static constexpr bool kScaled = true;

  // 255 gives NaN, from infinity less itself.
  static HWY_INLINE Wide scale_of(WideBits code) {
    const Wide power = hn::BitCast(kWide, hn::ShiftLeft<23>(code));
    const Wide least = hn::Set(kWide, 0x1p-127F);
    return hn::IfThenElse(hn::Lt(power, least), least, hn::Add(power, hn::Sub(power, power)));
  }

  static HWY_INLINE void decode(WideBits word, Wide scale, Wide* weights) {
    weights[0] = hn::Mul(decode_small_float<4, 3>(hn::ShiftLeft<24>(word)), scale);
    weights[1] = hn::Mul(decode_small_float<4, 3>(hn::ShiftLeft<16>(word)), scale);
    weights[2] = hn::Mul(decode_small_float<4, 3>(hn::ShiftLeft<8>(word)), scale);
    weights[3] = hn::Mul(decode_small_float<4, 3>(word), scale);
  }
};

struct Nvfp4Codes {
  static constexpr int kCodes = 8;
  static constexpr int kGroupWords = 2;
  static constexpr bool kScaled = true;

  static HWY_INLINE Wide scale_of(WideBits code) {
    const WideBits ones = hn::Set(kWideBits, 0x7F);
    const WideBits nan = hn::VecFromMask(kWideBits, hn::Eq(hn::And(code, ones), ones));
    return hn::Or(decode_small_float<4, 3>(hn::ShiftLeft<24>(code)), hn::BitCast(kWide, nan));
  }

#if HWY_TARGET == HWY_SCALAR
  static HWY_INLINE void decode(WideBits word, Wide scale, Wide* weights) {
    for (int code = kCodes - 1; code >= 0; --code, word = hn::ShiftLeft<4>(word)) {
      weights[code] = hn::Mul(decode_small_float<2, 1>(word), scale);
    }
  }
#else
  // Twice a code's value is a small integer, which a byte shuffle finds for four columns at once.
  static HWY_INLINE void decode(WideBits word, Wide scale, Wide* weights) {
    alignas(16) static constexpr int8_t kDoubled[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    const auto table = hn::LoadDup128(hn::Repartition<int8_t, decltype(kWide)>(), kDoubled);
    const Wide unit = hn::Mul(scale, hn::Set(kWide, 0x1p-25F));
    for (int odd = 0; odd < 2; ++odd, word = hn::ShiftRight<4>(word)) {
      const WideBits bytes = hn::TableLookupBytes(table, hn::And(word, hn::Set(kWideBits, 0x0F0F0F0F)));
      const WideBits top = hn::Set(kWideBits, 0xFF000000U);
      const WideBits on_top[] = {hn::ShiftLeft<24>(bytes), hn::And(hn::ShiftLeft<16>(bytes), top),
                                 hn::And(hn::ShiftLeft<8>(bytes), top), hn::And(bytes, top)};
      for (int byte = 0; byte < 4; ++byte) {
        const auto integer = hn::BitCast(hn::RebindToSigned<decltype(kWide)>(), on_top[byte]);
        weights[2 * byte + odd] = hn::Mul(hn::ConvertTo(kWide, integer), unit);
      }
    }
  }
#endif
};

// Hands `sink` the weights of a tile of the panel's rows, each row's in column order. A last column of padding is
// among them if the count is odd.
template <typename Codes, typename Sink>
HWY_INLINE void decode_tile(const Panel& panel, int first_row, int first_column, int columns, Sink& sink) {
  constexpr int kGroupColumns = Codes::kCodes * Codes::kGroupWords;
  const uint32_t* words = panel.words + first_column / Codes::kCodes * kPanelRows + first_row;
  for (int64_t column = first_column; column < first_column + columns;) {
    Wide scales[kTileVectors];
    for (int v = 0; v < kTileVectors; ++v) {
      scales[v] = hn::Zero(kWide);
      if constexpr (Codes::kScaled) {
        const uint8_t* codes = panel.scales + column / kGroupColumns * kPanelRows + first_row + v * kWideLanes;
        scales[v] = Codes::scale_of(hn::PromoteTo(kWideBits, hn::LoadU(hn::Rebind<uint8_t, decltype(kWide)>(), codes)));
      }
    }
#pragma GCC unroll 1
    for (int word = 0; word < Codes::kGroupWords; ++word, words += kPanelRows, column += Codes::kCodes) {
      __builtin_prefetch(words + kPrefetchBytes / 4);
      __builtin_prefetch(words + kPrefetchBytes / 4 + kPanelRows / 2);
#pragma GCC unroll 4
      for (int v = 0; v < kTileVectors; ++v) {
        Wide weights[Codes::kCodes];
        Codes::decode(hn::Load(kWideBits, words + v * kWideLanes), scales[v], weights);
#pragma GCC unroll 8
        for (int code = 0; code < Codes::kCodes; ++code) sink.take(column + code, v, weights[code]);
      }
    }
  }
}

// The running sums of `Inputs` inputs with a tile of the panel's rows.
template <int Inputs>
struct SumTile {
  HWY_INLINE SumTile(const float* const* inputs, float* stored_sums) : in(inputs), stored(stored_sums) {
#pragma GCC unroll 12
    for (int t = 0; t < Inputs * kTileVectors; ++t) sums[t] = hn::LoadU(kWide, stored_at(t));
  }

  HWY_INLINE void take(int64_t column, int v, Wide weight) {
#pragma GCC unroll 6
    for (int i = 0; i < Inputs; ++i) {
      sums[i * kTileVectors + v] = hn::MulAdd(hn::Set(kWide, in[i][column]), weight, sums[i * kTileVectors + v]);
    }
  }

  HWY_INLINE void store() const {
#pragma GCC unroll 12
    for (int t = 0; t < Inputs * kTileVectors; ++t) hn::StoreU(sums[t], kWide, stored_at(t));
  }

  [[nodiscard]] float* stored_at(int t) const {
    return stored + t / kTileVectors * kPanelRows + t % kTileVectors * kWideLanes;
  }

  const float* const* in;
  float* stored;
  Wide sums[Inputs * kTileVectors];
};

struct DecodedChunk {
  HWY_INLINE void take(int64_t column, int v, Wide weight) const {
    hn::Store(weight, kWide, weights + (column - first_column) * kPanelRows + v * kWideLanes);
  }

  float* weights;  // [columns][kPanelRows]
  int64_t first_column;
  int64_t end_column;
};

// Takes the inputs `Inputs` at a time, and hands what is left to the next smaller tile. Meanwhile the chunk's
// successor, which has `ahead_step` bytes a column, is fetched.
template <int Inputs>
void multiply_chunk(const DecodedChunk& chunk, const char* ahead, int64_t ahead_step, const float* const* in, int count,
                    float* sums) {
  for (; count >= Inputs; count -= Inputs, in += Inputs, sums += Inputs * kPanelRows, ahead_step = 0) {
    SumTile<Inputs> tile(in, sums);
    const float* weights = chunk.weights;
    for (int64_t column = chunk.first_column; column < chunk.end_column; ++column, weights += kPanelRows) {
      __builtin_prefetch(ahead, 0, 2);
      ahead += ahead_step;
#pragma GCC unroll 4
      for (int v = 0; v < kTileVectors; ++v) tile.take(column, v, hn::Load(kWide, weights + v * kWideLanes));
    }
    tile.store();
  }
  if constexpr (Inputs > 1) multiply_chunk<Inputs - 1>(chunk, ahead, ahead_step, in, count, sums);
}

template <typename Codes, int Inputs>
void multiply_directly(const Panel& panel, int first_row, int columns, const float* const* in, float* sums) {
  SumTile<Inputs> tile(in, sums);
  decode_tile<Codes>(panel, first_row, 0, columns, tile);
  tile.store();
}

// One or two inputs meet each weight as it is decoded. More share chunks that are decoded into the first cache.
template <typename Codes>
void multiply_tile(const Panel& panel, int first_row, int columns, const float* const* in, int count, float* sums) {
  if (count == 1 && columns % 2 == 0) return multiply_directly<Codes, 1>(panel, first_row, columns, in, sums);
  if (count == 2 && columns % 2 == 0) return multiply_directly<Codes, 2>(panel, first_row, columns, in, sums);
  constexpr int64_t kColumnBytes = sizeof(uint32_t) * kPanelRows / Codes::kCodes;
  alignas(64) float weights[kChunkColumns * kPanelRows];
  for (int first = 0; first < columns; first += kChunkColumns) {
    DecodedChunk chunk{weights, first, std::min(first + kChunkColumns, columns)};
    decode_tile<Codes>(panel, first_row, first, static_cast<int>(chunk.end_column) - first, chunk);
    const char* ahead = reinterpret_cast<const char*>(panel.words) + chunk.end_column * kColumnBytes;
    multiply_chunk<kTileInputs>(chunk, ahead, kColumnBytes, in, count, sums);
  }
}

void multiply_panel(const Panel& panel, int columns, const float* const* in, int count, float* sums) {
  const auto multiply = panel.format == WeightFormat::kNvfp4   ? multiply_tile<Nvfp4Codes>
                        : panel.format == WeightFormat::kMxfp8 ? multiply_tile<Mxfp8Codes>
                                                               : multiply_tile<Bf16Codes>;
  std::fill_n(sums, count * kPanelRows, 0.0F);
  for (int row = 0; row < panel.rows; row += kTileVectors * kWideLanes)
    multiply(panel, row, columns, in, count, sums + row);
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
