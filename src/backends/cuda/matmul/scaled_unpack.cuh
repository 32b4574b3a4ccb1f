// Turns the codes of scaled.h into bf16, exactly, and its records into floats, and makes a unit's sums of them.
//
// The order of the sums: the codes of each run are summed from zero on the tensor cores, and so are its inputs. Then
// sum = fma(scale, codes' sum, sum) and sum = fma(bias, inputs' sum, sum), in rising order through a slice.
#pragma once

#include "backends/cuda/matmul/unpack.cuh"
#include "backends/cuda/weights/device_tables.cuh"

namespace lockstep::cuda {

using ScaledCodes = HalfLayout::Codes;
using ScaledScales = HalfLayout::Scales;

// An unsigned code of up to eight bits, taken as a bf16's lowest bits, is its own value times 2^-133.
class IntegerDecoder {
 public:
  __device__ explicit IntegerDecoder(int zero)
      : less_zero_((bits_of(static_cast<float>(zero) / -kIntegerMakeup) >> 16) * 0x10001U) {}
  // `codes` has one in the low bits of each half.
  __device__ uint32_t operator()(uint32_t codes) const {
    return multiply_add_bf16(codes, 0x7F007F00U, less_zero_);  // 2^127
  }

 private:
  uint32_t less_zero_;
};

__device__ inline uint32_t decode_e4m3_pair(uint32_t codes) {
  return multiply_bf16((codes << 4 & 0x07F007F0U) | (codes << 8 & 0x80008000U), 0x7B807B80U);  // 2^120
}

// What a code of 1 unpacks to, twice.
__device__ inline uint32_t unit_pair(const ScaledLayout& layout) {
  return layout.has_integers() ? 0x3C803C80U : 0x3F803F80U;
}

// `word(i)` and `half(i)` read the row's record.
template <typename Word, typename Half>
__device__ __forceinline__ GroupFactors decode_factors(const HalfLayout& layout, int column, const Word& word,
                                                       const Half& half) {
  const int group = column >> layout.group_shift;
  if (layout.scales == ScaledScales::kOfBlocks) return layout.form.factors(half, group);
  if (layout.scales == ScaledScales::kTwoFloats)
    return {float_from_bits(word(2 * group)), float_from_bits(word(2 * group + 1))};
  const uint32_t bits = word(group);
  if (layout.scales == ScaledScales::kFloat) return {float_from_bits(bits), 0};
  GroupFactors factors{low_float(bits), high_float(bits)};
  if (layout.scales == ScaledScales::kF16Pair)
    factors = {f16_to_float(static_cast<uint16_t>(bits)), f16_to_float(static_cast<uint16_t>(bits >> 16))};
  if (layout.has_zero_points) factors.offset *= factors.scale;
  return factors;
}

// The layout, in a way that seems to depend on the unit. Else what every type needs of it would be worked out ahead of
// the caller's loop, and spill.
__device__ inline const ScaledLayout& read_anew(const ScaledLayout& layout, SharedAddress unit) {
  return (&layout)[unit >> 31];
}

// One thread's part of a unit in shared memory.
class ScaledUnit {
 public:
  __device__ __forceinline__ ScaledUnit(const ScaledLayout& layout, SharedAddress unit)
      : thread_(threadIdx.x % 32), one_(unit_pair(layout)) {
    unpack_half<0>(layout, unit);
    unpack_half<1>(layout, unit + layout.second_offset);
  }

  // The factors of rows g and g + 8, for each run of 32 columns that has `Runs`.
  template <int Runs, bool Biased>
  struct Quarter {
    GroupFactors at[Runs][2];
  };

  // The four threads of a row have each decoded one quarter's.
  template <int Runs, bool Biased>
  __device__ __forceinline__ Quarter<Runs, Biased> quarter(int index) const {
    Quarter<Runs, Biased> factors;
#pragma unroll
    for (int i = 0; i < 2 * Runs; ++i) {
      const GroupFactors& own = own_[i / 2][i % 2];
      factors.at[i / 2][i % 2] = {__shfl_sync(kWholeWarp, own.scale, index, 4),
                                  Biased ? __shfl_sync(kWholeWarp, own.offset, index, 4) : 0};
    }
    return factors;
  }

  // `inputs` are eight tokens' values for that quarter.
  template <int Runs, bool Biased>
  __device__ __forceinline__ void add(float (&sums)[4], int index, const Quarter<Runs, Biased>& factors,
                                      const uint32_t (&inputs)[4]) const {
    const uint32_t ones[4] = {one_, one_, one_, one_};
#pragma unroll
    for (int run = 0; run < Runs; ++run) {
      float of_codes[4] = {};
      float of_inputs[4] = {};
#pragma unroll
      for (int step = run; step < run + 2 / Runs; ++step) {
        multiply_add(of_codes, codes_[2 * index + step], inputs[2 * step], inputs[2 * step + 1]);
        if (Biased) multiply_add(of_inputs, ones, inputs[2 * step], inputs[2 * step + 1]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[i] = fmaf(factors.at[run][i / 2].scale, of_codes[i], sums[i]);
        if (Biased) sums[i] = fmaf(factors.at[run][i / 2].offset, of_inputs[i], sums[i]);
      }
    }
  }

  // The codes of the other two take their place.
  __device__ __forceinline__ void drop_two_quarters() {
#pragma unroll
    for (int i = 0; i < 16; ++i) codes_[i / 4][i % 4] = codes_[4 + i / 4][i % 4];
  }

 private:
  template <int Half>
  __device__ __forceinline__ uint32_t& pair(int index) {
    return codes_[index / 2][index % 2 * 2 + Half];
  }

  template <int First, int Width>
  __device__ __forceinline__ void load_plane(SharedAddress half, uint32_t* words) const {
    const SharedAddress at = half + plane_word_offset(First, Width, static_cast<int>(thread_), 0);
    if constexpr (Width == 1) words[0] = load_shared_word(at);
    if constexpr (Width == 2) {
      const uint2 both = load_shared_pair(at);
      words[0] = both.x;
      words[1] = both.y;
    }
#pragma unroll
    for (int i = 0; i + 4 <= Width; i += 4) {
      const uint4 four = load_shared_quad(at + i * 128);
      words[i] = four.x;
      words[i + 1] = four.y;
      words[i + 2] = four.z;
      words[i + 3] = four.w;
    }
  }

  template <int Width>
  __device__ __forceinline__ static uint32_t take_plane(const uint32_t* words, int index) {
    return words[index * Width / 16] >> (index * Width % 16) & ((1U << Width) - 1) * 0x10001U;
  }

  template <int Half, int Bits, typename Decode>
  __device__ __forceinline__ void unpack_planes(SharedAddress half, const Decode& decode) {
    constexpr int kLow = low_plane_bits(Bits);
    uint32_t words[Bits];
    load_plane<0, kLow>(half, words);
    if constexpr (Bits > kLow) load_plane<kLow, Bits - kLow>(half, words + kLow);
#pragma unroll
    for (int index = 0; index < 16; ++index) {
      uint32_t both = take_plane<kLow>(words, index);
      if constexpr (Bits > kLow) both |= take_plane<Bits - kLow>(words + kLow, index) << kLow;
      pair<Half>(index) = decode(both);
    }
  }

  // Thread c looks up every fourth run of its row. The row's threads then trade pairs.
  template <typename Record>
  __device__ __forceinline__ void look_up_grid(const BlockForm& form, SharedAddress half, const Record& record,
                                               uint32_t (&nibbles)[4]) const {
    const unsigned c = thread_ % 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const unsigned bit = (thread_ / 4 * 16 + 4 * i + c) * form.bits;
      const SharedAddress at = half + bit / 32 * 4;
      const uint64_t window = uint64_t{load_shared_word(at + 4)} << 32 | load_shared_word(at);
      const uint32_t code = static_cast<uint32_t>(window >> (bit % 32)) & ((1U << form.bits) - 1);
      uint32_t word = form.nibbles(kDeviceTables, code, record, 4 * i);
      word = __byte_perm(word, __shfl_xor_sync(kWholeWarp, word, 1), c % 2 == 0 ? 0x6240 : 0x3715);
      nibbles[i] = __byte_perm(word, __shfl_xor_sync(kWholeWarp, word, 2), c < 2 ? 0x5410 : 0x3276);
    }
  }

  template <int Half>
  __device__ __forceinline__ void look_up_table(CodeTable which, const uint32_t (&nibbles)[4]) {
    constexpr uint32_t kUnsigned = 0x80808080U;
    const uint2* table = reinterpret_cast<const uint2*>(kDeviceTables.values[static_cast<int>(which)]);
    const uint2 low = table[0];
    const uint2 high = table[1];
    const IntegerDecoder decode(128);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t four = nibbles[i / 2] >> (i % 2 * 16);
      const uint32_t bytes =
          __byte_perm(__byte_perm(low.x ^ kUnsigned, low.y ^ kUnsigned, four),
                      __byte_perm(high.x ^ kUnsigned, high.y ^ kUnsigned, four), 0x3210 | (four >> 1 & 0x4444));
      pair<Half>(2 * i) = decode(__byte_perm(bytes, 0, 0x4140));
      pair<Half>(2 * i + 1) = decode(__byte_perm(bytes, 0, 0x4342));
    }
  }

  template <int Half>
  __device__ __forceinline__ void unpack_half(const ScaledLayout& whole, SharedAddress half) {
    const HalfLayout& layout = whole.halves[Half];
    const BlockForm& form = layout.form;
    const SharedAddress record = half + layout.record_offset(static_cast<int>(thread_ / 4));
    const auto record_word = [&](int at) { return load_shared_word(record + 4 * at); };
    const auto record_half = [&](int at) { return load_shared_half(record + 2 * at); };
    const int column = static_cast<int>(thread_ % 4) * kRunColumns;
    own_[1][Half] = own_[0][Half] = decode_factors(layout, column, record_word, record_half);
    if (form.group < kRunColumns) own_[1][Half] = decode_factors(layout, column + 16, record_word, record_half);

    const IntegerDecoder decode(form.zero);
    if (form.codes != BlockForm::Codes::kLinear) {
      uint32_t nibbles[4];
      form.codes == BlockForm::Codes::kTable ? load_plane<0, 4>(half, nibbles)
                                             : look_up_grid(form, half, record_half, nibbles);
      look_up_table<Half>(form.table, nibbles);
    } else if (form.bits == 4) {
      unpack_planes<Half, 4>(half, decode);
    } else if (layout.codes == ScaledCodes::kE4m3) {
      unpack_planes<Half, 8>(half, decode_e4m3_pair);
    } else if (form.bits == 8) {
      unpack_planes<Half, 8>(half, decode);
    } else if (form.bits == 5) {
      unpack_planes<Half, 5>(half, decode);
    } else if (form.bits == 6) {
      unpack_planes<Half, 6>(half, decode);
    } else if (form.bits == 3) {
      unpack_planes<Half, 3>(half, decode);
    } else if (form.bits == 2) {
      unpack_planes<Half, 2>(half, decode);
    } else {
      unpack_planes<Half, 16>(half, [](uint32_t codes) { return codes; });
    }
  }

  uint32_t thread_;
  uint32_t one_;
  uint32_t codes_[8][4];    // A operands
  GroupFactors own_[2][2];  // [16 columns of this thread's quarter][half]
};

// Calls `body.template operator()<Runs, Biased>()`.
template <typename Body>
__device__ __forceinline__ void with_runs(const ScaledLayout& layout, const Body& body) {
  if (layout.has_short_runs) {
    layout.has_biases ? body.template operator()<2, true>() : body.template operator()<2, false>();
  } else {
    layout.has_biases ? body.template operator()<1, true>() : body.template operator()<1, false>();
  }
}

// One weight of a unit in global memory, before the row's scale.
__device__ inline float scaled_weight(const ScaledLayout& whole, const std::byte* unit, int row, int column) {
  const HalfLayout layout = whole.half_of(row);
  const BlockForm& form = layout.form;
  const std::byte* half = unit + whole.half_offset(row);
  const std::byte* record = half + layout.record_offset(row % kHalfRows);
  const auto word_of = [](const std::byte* start) {
    return [=](int at) { return reinterpret_cast<const uint32_t*>(start)[at]; };
  };
  const auto half_of = [](const std::byte* start) {
    return [=](int at) { return uint32_t{reinterpret_cast<const uint16_t*>(start)[at]}; };
  };
  const int index = column / 8;
  const auto word = [&](int first, int width) {
    return word_of(half + plane_word_offset(first, width, row % kHalfRows * 4 + column % 8 / 2, index * width / 16))(0);
  };
  const auto plane = [&](int first, int width) {
    return word(first, width) >> (column % 2 * 16 + index * width % 16) & ((1U << width) - 1);
  };
  float value = 0;
  if (form.codes == BlockForm::Codes::kLinear) {
    const int low = low_plane_bits(form.bits);
    const uint32_t code = plane(0, low) | (form.bits > low ? plane(low, form.bits - low) << low : 0);
    value = low_float(layout.codes == ScaledCodes::kInteger ? IntegerDecoder(form.zero)(code)
                      : layout.codes == ScaledCodes::kE4m3  ? decode_e4m3_pair(code)
                                                            : code);
  } else {
    const auto from_grid = [&] {
      const uint32_t code = stream_code(half_of(half), form.bits, row % kHalfRows * 16 + index);
      return form.nibbles(kDeviceTables, code, half_of(record), index) >> (column % 8 * 4);
    };
    const uint32_t nibble =
        form.codes == BlockForm::Codes::kGrid ? from_grid() : word(0, 4) >> (index % 4 * 8 + column % 2 * 4);
    value = static_cast<float>(kDeviceTables.values[static_cast<int>(form.table)][nibble & 15]) / kIntegerMakeup;
  }
  const GroupFactors factors = decode_factors(layout, column, word_of(record), half_of(record));
  return form.has_offsets ? fmaf(factors.scale, value, factors.offset * low_float(unit_pair(whole)))
                          : factors.scale * value;
}

}  // namespace lockstep::cuda
