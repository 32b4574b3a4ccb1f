// Turns the codes of scaled.h into bf16, exactly, and its records into floats.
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
  // `codes` has one in each half, from bit `shift` on and within the low byte.
  __device__ uint32_t operator()(uint32_t codes, int shift = 0) const {
    return multiply_add_bf16(codes, 0x7F007F00U - shift * 0x00800080U, less_zero_);  // 2^(127 - shift)
  }

 private:
  uint32_t less_zero_;
};

// Bytes `odd` and `odd` + 2.
__device__ inline uint32_t decode_e4m3_pair(uint32_t codes, int odd = 0) {
  const uint32_t both = pick_bytes(codes, 0, odd == 0 ? 0xA280 : 0xB391);  // each with its sign above it
  return multiply_bf16(both << 4 & kE4m3Bits, 0x7B807B80U);                // 2^120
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

// The same from shared memory, with one read for both steps.
__device__ __forceinline__ GroupFactors load_factors(const HalfLayout& layout, SharedAddress record, int column) {
  const auto word = [&](int at) { return load_shared_word(record + 4 * at); };
  const auto half = [&](int at) { return load_shared_half(record + 2 * at); };
  const BlockForm& form = layout.form;
  if (form.step_bits == 0) return decode_factors(layout, column, word, half);
  const auto bit = static_cast<unsigned>(form.planes() * (16 + (column >> layout.group_shift) * form.step_bits));
  const bool may_straddle = 16 % (form.planes() * form.step_bits) != 0;
  const auto first = static_cast<int>(bit / 16);
  const uint32_t steps =
      (may_straddle ? __byte_perm(half(first), half(min(first + 1, form.record_halves() - 1)), 0x5410) : half(first)) >>
      bit % 16;
  const uint32_t mask = (1U << form.step_bits) - 1;
  return form.stepped(half, steps & mask, steps >> form.step_bits & mask);
}

// Of a thread's run in a quarter of a grid. `word(i)` reads the unit's half, and `half(i)` the row's record.
template <typename Word, typename Half>
__device__ __forceinline__ uint32_t grid_nibbles(const BlockForm& form, unsigned thread, int quarter, const Word& word,
                                                 const Half& half) {
  const int bit = quarter * form.bits;
  const auto plane = [&](int index) {
    const int width = index < form.bits / 8 ? 32 : form.bits % 8 * 4;
    const unsigned at = 32 * index + thread * width / 32;
    return __funnelshift_r(word(at), (width & (width - 1)) == 0 ? 0 : word(at + 1), thread * width);
  };
  const uint32_t code = __funnelshift_r(plane(bit / 32), plane((bit + form.bits - 1) / 32), bit);
  const auto entry = [](int first, uint32_t index) {
    if (first == BlockTables::kGridWords) return spread_signs(index);
    compute_now(index);  // so that one instruction makes the address
    return (kDeviceTables.words + first)[index];
  };
  return form.nibbles_from(entry, code & ((1U << form.bits) - 1), half, 4 * quarter);
}

// One thread's codes of one row of a unit in shared memory, a quarter of the columns at a time. With `Held`, which
// needs a constant layout, they are all loaded at the start, in the fewest instructions.
template <bool Held>
class RowCodes {
 public:
  __device__ __forceinline__ RowCodes(const HalfLayout& layout, SharedAddress half, unsigned thread)
      : half_(half), thread_(thread) {
    if constexpr (Held) {
      const BlockForm& form = layout.form;
      if (form.codes == BlockForm::Codes::kGrid) return;
      const int low = low_plane_bits(form.bits);
      load_plane(0, low);
      load_plane(low, form.bits - low);
    }
  }

  // Pairs 4 `quarter` and the next three.
  __device__ __forceinline__ void unpack(const HalfLayout& layout, int quarter, uint32_t (&pairs)[4]) const {
    const BlockForm& form = layout.form;
    if (Held && form.table == CodeTable::kIq3s) {
      unpack_odd_numbers(look_up_grid(layout, quarter), pairs);
    } else if (form.codes != BlockForm::Codes::kLinear) {
      const bool is_stored = form.codes == BlockForm::Codes::kTable;
      look_up_table(form.table, is_stored ? word(0, 4, quarter) : look_up_grid(layout, quarter), pairs);
    } else if (form.bits == 4) {
      unpack_integers<4>(form.zero, quarter, pairs);
    } else if (form.bits == 8) {
      unpack_bytes(layout, quarter, pairs);
    } else if (form.bits == 5) {
      unpack_integers<5>(form.zero, quarter, pairs);
    } else if (form.bits == 6) {
      unpack_integers<6>(form.zero, quarter, pairs);
    } else if (form.bits == 3) {
      unpack_integers<3>(form.zero, quarter, pairs);
    } else if (form.bits == 2) {
      unpack_integers<2>(form.zero, quarter, pairs);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = word(0, 16, 4 * quarter + i);
    }
  }

 private:
  // Of the plane of `width` bits from bit `first` on.
  [[nodiscard]] __device__ __forceinline__ SharedAddress word_address(int first, int width, int index) const {
    return half_ + plane_word_offset(first, width, static_cast<int>(thread_), index);
  }
  [[nodiscard]] __device__ __forceinline__ uint32_t word(int first, int width, int index) const {
    if constexpr (Held) return words_[first + index];
    return load_shared_word(word_address(first, width, index));
  }

  __device__ __forceinline__ void load_plane(int first, int width) {
    if (width == 1) words_[first] = load_shared_word(word_address(first, 1, 0));
    if (width == 2) {
      const uint2 both = load_shared_pair(word_address(first, 2, 0));
      words_[first] = both.x;
      words_[first + 1] = both.y;
    }
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      if (i + 4 > width) continue;
      const uint4 four = load_shared_quad(word_address(first, width, i));
      words_[first + i] = four.x;
      words_[first + i + 1] = four.y;
      words_[first + i + 2] = four.z;
      words_[first + i + 3] = four.w;
    }
  }

  // A plane of up to four bits, moved so that the quarter's first pair is lowest.
  [[nodiscard]] __device__ __forceinline__ uint32_t quarter_word(int first, int width, int quarter) const {
    return word(first, width, quarter * width / 4) >> (4 * quarter * width % 16);
  }

  template <int Bits>
  __device__ __forceinline__ void unpack_integers(int zero, int quarter, uint32_t (&pairs)[4]) const {
    constexpr int kLow = low_plane_bits(Bits);
    constexpr int kHigh = Bits - kLow;
    constexpr uint32_t kLowMask = ((1U << kLow) - 1) * 0x10001U;
    const IntegerDecoder decode(zero);
    const uint32_t low = quarter_word(0, kLow, quarter);
    if constexpr (kHigh == 0) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pairs[i] = decode(low >> (i * kLow / 8 * 8) & kLowMask << (i * kLow % 8), i * kLow % 8);
    } else if constexpr (kLow == 4) {
      const uint32_t high = word(kLow, kHigh, quarter * kHigh / 4);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int bit = plane_bit(kLow, kHigh, 4 * quarter + i) % 8;
        const uint32_t above = __funnelshift_l(high, high, kLow - bit) & (((1U << kHigh) - 1) << kLow) * 0x01010101U;
        const uint32_t bytes = mask_and_set(low >> 4 * i, 0x0F0F0F0FU, above);
        pairs[i] = decode(bytes & 0x00FF00FFU);
        pairs[2 + i] = decode(__byte_perm(bytes, 0, 0x4341));
      }
    } else {
      const uint32_t high = quarter_word(kLow, kHigh, quarter);
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = decode((low >> i * kLow & kLowMask) | (high >> i & 0x10001U) << kLow);
    }
  }

  __device__ __forceinline__ void unpack_bytes(const HalfLayout& layout, int quarter, uint32_t (&pairs)[4]) const {
    const uint32_t words[] = {word(0, 8, 2 * quarter), word(0, 8, 2 * quarter + 1)};
    if (layout.codes == ScaledCodes::kE4m3) {
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = decode_e4m3_pair(words[i / 2], i % 2);
      return;
    }
    const IntegerDecoder decode(layout.form.zero);
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = decode(__byte_perm(words[i / 2], 0, i % 2 == 0 ? 0x4240 : 0x4341));
  }

  // Thread c looks up run c of the quarter. The row's threads then trade pairs.
  [[nodiscard]] __device__ __forceinline__ uint32_t look_up_grid(const HalfLayout& layout, int quarter) const {
    const BlockForm& form = layout.form;
    const unsigned c = thread_ % 4;
    const SharedAddress record = half_ + layout.record_offset(static_cast<int>(thread_ / 4));
    const auto word = [&](unsigned at) { return load_shared_word(half_ + 4 * at); };
    const auto half = [&](int at) { return load_shared_half(record + 2 * at); };
    uint32_t nibbles = grid_nibbles(form, thread_, quarter, word, half);
    const uint32_t other = __shfl_xor_sync(kWholeWarp, nibbles, 1);
    if (shares_runs(form)) return pick_bytes(nibbles, other, c % 2 == 0 ? 0x6420 : 0x3175);
    nibbles = pick_bytes(nibbles, other, c % 2 == 0 ? 0x6240 : 0x3715);
    return pick_bytes(nibbles, __shfl_xor_sync(kWholeWarp, nibbles, 2), c < 2 ? 0x5410 : 0x3276);
  }

  // A sign and three bits m stand for 2 m + 1.
  __device__ __forceinline__ static void unpack_odd_numbers(uint32_t nibbles, uint32_t (&pairs)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t both = pick_bytes(nibbles << 4, nibbles, 0xC480 + 0x1111 * i);  // each with its sign above it
      pairs[i] = IntegerDecoder(0)(mask_and_set(both, 0x80708070U, 0x00080008U), 3);
    }
  }

  // Both halves of the table are held in seven bits, so `pick_bytes` gives zero from the one that a nibble does not
  // name. One table needs all eight; its first half is negative, and is held as magnitudes.
  __device__ __forceinline__ static void look_up_table(CodeTable which, uint32_t nibbles, uint32_t (&pairs)[4]) {
    const bool is_wide = which == CodeTable::kNonLinear;
    const uint4 values = *reinterpret_cast<const uint4*>(kDeviceTables.values[static_cast<int>(which)]);
    const auto raised = [](uint32_t four) { return (four ^ 0x80808080U) - 0x40404040U; };
    const auto first_half = [&](uint32_t four) { return is_wide ? ~four + 0x01010101U : raised(four); };
    const auto second_half = [&](uint32_t four) { return is_wide ? four : raised(four); };
    const IntegerDecoder decode(is_wide ? 128 : 64);
    const uint32_t flipped = nibbles ^ 0x88888888U;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t first = pick_bytes(first_half(values.x), first_half(values.y), nibbles >> 16 * i);
      const uint32_t second = pick_bytes(second_half(values.z), second_half(values.w), flipped >> 16 * i);
      const uint32_t bytes = is_wide ? 0x80808080U + second - first : second + first;
      pairs[2 * i] = decode(__byte_perm(bytes, 0, 0x4140));
      pairs[2 * i + 1] = decode(__byte_perm(bytes, 0, 0x4342));
    }
  }

  SharedAddress half_;
  unsigned thread_;
  uint32_t words_[Held ? 8 : 1];
};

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
    return word(first, width) >> (column % 2 * 16 + plane_bit(first, width, index) % 16) & ((1U << width) - 1);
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
      const int c = shares_runs(form) ? column % 8 / 4 * 2 + index % 4 / 2 : index % 4;
      const int place = shares_runs(form) ? index % 2 * 4 + column % 4 : column % 8;
      return grid_nibbles(form, row % kHalfRows * 4 + c, index / 4, word_of(half), half_of(record)) >> 4 * place;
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
