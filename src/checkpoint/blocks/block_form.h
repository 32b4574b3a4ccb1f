// How backends keep GGUF's blocks. Every type is w = scale * code + offset, with a scale and an offset for a group of
// columns, and the types differ mostly in where they put their bits. So a row is loaded as strips of 128 columns, which
// have the same bits in one of a few plain orders: a stream of codes, and a record of 16-bit halves.
//
// A record has an F16 scale, and perhaps an F16 offset, for each group. In a stepped type it has them once, and then a
// stream of small numbers, the steps, that multiply them for each group. Both strips of a block of 256 hold its F16s.
#pragma once

#include <cstdint>

#include "base/numbers.h"

namespace lockstep {

// GGUF's id, or kPlain for what is not in blocks.
enum class BlockType : uint8_t { kPlain = 0 };

inline constexpr int kStripColumns = 128;
inline constexpr int kGridRun = 8;  // the columns that one code of a grid stands for
inline constexpr int kMostRecordHalves = 8;

enum class CodeTable : uint8_t { kNonLinear, kIq3s, kIq3xxs, kIq2, kIq1, kE2m1, kCount };

struct BlockTables {
  static constexpr int kGridWords = 4608;
  // Each has a nibble for a column. After the grids' entries come the sign bits for codes with 8, 7 and 1 of those.
  uint32_t words[kGridWords + 256 + 128 + 2];
  alignas(16) int8_t values[static_cast<int>(CodeTable::kCount)][16];  // of a nibble; E2M1's are doubled
};

struct GroupFactors {
  float scale;
  float offset;
};

struct BlockForm {
  enum class Codes : uint8_t {
    kLinear,  // less `zero`
    kTable,   // a nibble, which picks one of `table`
    kGrid,    // for each run, one or two indexes of a grid and then signs, which together make eight such nibbles
  };
  Codes codes = Codes::kLinear;
  uint8_t bits = 0;  // of a code
  uint8_t zero = 0;
  CodeTable table = CodeTable::kNonLinear;
  uint8_t grid = 0;  // its first entry, over 256
  uint8_t index_bits = 0;
  uint8_t indexes = 0;

  uint8_t group = 32;
  bool has_offsets = false;
  // A scale is its F16 times ((step * step_gain | step_odd) + step_base) / 2^step_shift. An offset is minus its F16
  // times its own step.
  uint8_t step_bits = 0;
  uint8_t step_gain = 1;
  uint8_t step_odd = 0;
  int8_t step_base = 0;
  uint8_t step_shift = 0;

  bool operator==(const BlockForm&) const = default;

  [[nodiscard]] LOCKSTEP_HOST_DEVICE constexpr int code_columns() const { return codes == Codes::kGrid ? kGridRun : 1; }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE constexpr int code_bytes() const {
    return kStripColumns / code_columns() * bits / 8;
  }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE constexpr int planes() const { return has_offsets ? 2 : 1; }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE constexpr int record_halves() const {
    const int factors = kStripColumns / group * planes();
    return step_bits == 0 ? factors : planes() + ceil_div(factors * step_bits, 16);
  }

  // `half(i)` reads the record, here and below.
  template <typename Half>
  [[nodiscard]] LOCKSTEP_HOST_DEVICE uint32_t step(const Half& half, int index) const {
    const auto bit = static_cast<unsigned>(16 * planes() + index * step_bits);
    const auto first = static_cast<int>(bit / 16);
    const uint32_t high = (step_bits & (step_bits - 1)) != 0 && bit % 16 + step_bits > 16 ? half(first + 1) : 0;
    return (half(first) | high << 16) >> (bit % 16) & ((1U << step_bits) - 1);
  }

  [[nodiscard]] LOCKSTEP_HOST_DEVICE float step_unit() const { return float_from_bits((127U - step_shift) << 23); }

  // Both are exact.
  template <typename Half>
  [[nodiscard]] LOCKSTEP_HOST_DEVICE GroupFactors factors(const Half& half, int index) const {
    const auto f16 = [&](int at) { return f16_to_float(static_cast<uint16_t>(half(at))); };
    if (step_bits == 0) return {f16(index * planes()), has_offsets ? f16(2 * index + 1) : 0};
    return stepped(half, step(half, index * planes()), has_offsets ? step(half, 2 * index + 1) : 0);
  }

  template <typename Half>
  [[nodiscard]] LOCKSTEP_HOST_DEVICE GroupFactors stepped(const Half& half, uint32_t of_scale,
                                                          uint32_t of_offset) const {
    const auto f16 = [&](int at) { return f16_to_float(static_cast<uint16_t>(half(at))); };
    const auto steps = static_cast<int>(of_scale * step_gain | step_odd) + step_base;
    return {f16(0) * step_unit() * static_cast<float>(steps),
            has_offsets ? -f16(1) * static_cast<float>(of_offset) : 0};
  }

  // The nibbles of a grid's run. A code with no signs has one for the whole group, in its step's lowest bit.
  template <typename Half>
  [[nodiscard]] LOCKSTEP_HOST_DEVICE uint32_t nibbles(const BlockTables& tables, uint32_t code, const Half& half,
                                                      int run) const {
    return nibbles_from([&](int first, uint32_t index) { return (tables.words + first)[index]; }, code, half, run);
  }

  // `entry(first, index)` reads the tables' words.
  template <typename Entry, typename Half>
  [[nodiscard]] LOCKSTEP_HOST_DEVICE uint32_t nibbles_from(const Entry& entry, uint32_t code, const Half& half,
                                                           int run) const {
    const uint32_t mask = (1U << index_bits) - 1;
    const int sign_bits = bits - indexes * index_bits;
    const uint32_t signs = sign_bits == 0 ? step(half, run * kGridRun / 32) & 1 : code >> (indexes * index_bits);
    const uint32_t second = indexes == 2 ? entry(256 * grid, code >> index_bits & mask) << 16 : 0;
    const int first_sign = BlockTables::kGridWords + (sign_bits == 8 ? 0 : sign_bits == 7 ? 256 : 384);
    return entry(256 * grid, code & mask) | second | entry(first_sign, signs);
  }
};

// Code `index` of a stream in 16-bit halves.
template <typename Half>
LOCKSTEP_HOST_DEVICE uint32_t stream_code(const Half& half, int bits, int index) {
  const int bit = index * bits;
  uint64_t window = half(bit / 16);
  for (int more = 1; 16 * more < bit % 16 + bits; ++more) window |= uint64_t{half(bit / 16 + more)} << (16 * more);
  return static_cast<uint32_t>(window >> (bit % 16)) & ((1U << bits) - 1);
}

}  // namespace lockstep
