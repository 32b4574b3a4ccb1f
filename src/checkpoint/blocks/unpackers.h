// GGUF's block types, an unpacker each. To add a type, write one more and name it in `All`.
//
// `code(b, i)` is the code of column i of the block at b, and `scale(b, i)` what its group's factors are made of.
#pragma once

#include "checkpoint/blocks/block_form.h"

namespace lockstep {

struct BlockFacts {
  const char* name;
  int id;
  int columns;
  int size_bytes;
  BlockForm form;
};

struct StoredFactors {
  uint32_t scale;  // F16; of MXFP4 and NVFP4, a byte
  uint32_t step = 0;
  uint32_t offset = 0;  // F16
  uint32_t offset_step = 0;
};

namespace unpackers {

using Bytes = const uint8_t*;
using Codes = BlockForm::Codes;

#define LOCKSTEP_UNPACKS LOCKSTEP_HOST_DEVICE static

LOCKSTEP_HOST_DEVICE inline uint32_t u16(Bytes b, int at = 0) { return b[2 * at] | uint32_t{b[2 * at + 1]} << 8; }
LOCKSTEP_HOST_DEVICE inline uint32_t u32(Bytes b, int at) { return u16(b, 2 * at) | u16(b, 2 * at + 1) << 16; }
LOCKSTEP_HOST_DEVICE inline uint32_t bit(Bytes b, int at) { return b[at / 8] >> (at % 8) & 1U; }
LOCKSTEP_HOST_DEVICE inline uint32_t two(Bytes b, int at) { return b[at / 4] >> (at % 4 * 2) & 3U; }
LOCKSTEP_HOST_DEVICE inline uint32_t nibble(Bytes b, int at) { return b[at / 2] >> (at % 2 * 4) & 15U; }
// Of fields that lie in layers: `width` bytes give their lowest `Bits` bits in turn, then their next, and so on.
template <int Bits>
LOCKSTEP_HOST_DEVICE uint32_t layered(Bytes b, int at, int width) {
  constexpr int kLayers = 8 / Bits;
  return b[at / (kLayers * width) * width + at % width] >> (at / width % kLayers * Bits) & ((1U << Bits) - 1);
}
// Q4_K's and Q5_K's: twelve bytes hold sixteen steps of six bits.
LOCKSTEP_HOST_DEVICE inline StoredFactors six_bit_steps(Bytes b, int i) {
  const Bytes own = b + 4 + i / 32;
  if (i < 128) return {u16(b), own[0] & 63U, u16(b, 1), own[4] & 63U};
  return {u16(b), (own[4] & 15U) | (own[-4] >> 6U) << 4U, u16(b, 1), uint32_t{own[4]} >> 4 | (own[0] >> 6U) << 4U};
}

constexpr BlockForm grid_form(CodeTable table, int first, int indexes, int index_bits, int sign_bits, int group,
                              int step_bits, int step_shift) {
  const auto byte = [](int value) { return static_cast<uint8_t>(value); };
  return {.codes = Codes::kGrid,
          .bits = byte(indexes * index_bits + sign_bits),
          .table = table,
          .grid = byte(first / 256),
          .index_bits = byte(index_bits),
          .indexes = byte(indexes),
          .group = byte(group),
          .step_bits = byte(step_bits),
          .step_gain = byte(sign_bits == 0 ? 1 : 2),
          .step_odd = 1,
          .step_shift = byte(step_shift)};
}

struct ScaleFirst {
  LOCKSTEP_UNPACKS StoredFactors scale(Bytes b, int /*i*/) { return {u16(b)}; }
};
struct ScaleAndOffsetFirst {
  LOCKSTEP_UNPACKS StoredFactors scale(Bytes b, int /*i*/) { return {u16(b), 0, u16(b, 1)}; }
};

struct Q80 : ScaleFirst {
  static constexpr BlockFacts kFacts{"Q8_0", 8, 32, 34, {.bits = 8, .zero = 128}};
  LOCKSTEP_UNPACKS uint32_t code(Bytes b, int i) { return b[2 + i] ^ 0x80U; }
};

struct Q40 : ScaleFirst {
  static constexpr BlockFacts kFacts{"Q4_0", 2, 32, 18, {.bits = 4, .zero = 8}};
  LOCKSTEP_UNPACKS uint32_t code(Bytes b, int i) { return layered<4>(b + 2, i, 16); }
};

struct Q41 : ScaleAndOffsetFirst {
  static constexpr BlockFacts kFacts{"Q4_1", 3, 32, 20, {.bits = 4, .has_offsets = true}};
  LOCKSTEP_UNPACKS uint32_t code(Bytes b, int i) { return layered<4>(b + 4, i, 16); }
};

struct Q50 : ScaleFirst {
  static constexpr BlockFacts kFacts{"Q5_0", 6, 32, 22, {.bits = 5, .zero = 16}};
  LOCKSTEP_UNPACKS uint32_t code(Bytes b, int i) { return layered<4>(b + 6, i, 16) | bit(b + 2, i) << 4; }
};

struct Q51 : ScaleAndOffsetFirst {
  static constexpr BlockFacts kFacts{"Q5_1", 7, 32, 24, {.bits = 5, .has_offsets = true}};
  LOCKSTEP_UNPACKS uint32_t code(Bytes b, int i) { return layered<4>(b + 8, i, 16) | bit(b + 4, i) << 4; }
};

struct Q20 : ScaleFirst {
  static constexpr BlockFacts kFacts{"Q2_0", 42, 64, 18, {.bits = 2, .zero = 1, .group = 64}};
  LOCKSTEP_UNPACKS uint32_t code(Bytes b, int i) { return two(b + 2, i); }
};

struct Iq4nl : Q40 {
  static constexpr BlockFacts kFacts{"IQ4_NL", 20, 32, 18, {.codes = Codes::kTable, .bits = 4}};
};

// This and the next are loaded as the formats of those names are.
struct Mxfp4 {
  static constexpr BlockFacts kFacts{"MXFP4", 39, 32, 17, {Codes::kTable, 4, 0, CodeTable::kE2m1}};
  LOCKSTEP_UNPACKS uint32_t code(Bytes b, int i) { return layered<4>(b + 1, i, 16); }
  LOCKSTEP_UNPACKS StoredFactors scale(Bytes b, int /*i*/) { return {b[0]}; }
};

struct Nvfp4 {
  static constexpr BlockFacts kFacts{
      "NVFP4", 40, 64, 36, {.codes = Codes::kTable, .bits = 4, .table = CodeTable::kE2m1, .group = 16}};
  LOCKSTEP_UNPACKS uint32_t code(Bytes b, int i) { return layered<4>(b + 4, i, 8); }
  // Here a scale has no sign, and E4M3's NaN stands for 0.
  LOCKSTEP_UNPACKS StoredFactors scale(Bytes b, int i) { return {(b[i / 16] & 0x7FU) % 0x7F}; }
};

struct Q2k {
  static constexpr BlockFacts kFacts{
      "Q2_K", 10, 256, 84, {.bits = 2, .group = 16, .has_offsets = true, .step_bits = 4}};
  LOCKSTEP_UNPACKS uint32_t code(Bytes b, int i) { return layered<2>(b + 16, i, 32); }
  LOCKSTEP_UNPACKS StoredFactors scale(Bytes b, int i) {
    return {u16(b + 80), nibble(b, i / 16 * 2), u16(b + 82), nibble(b, i / 16 * 2 + 1)};
  }
};

struct Q3k {
  static constexpr BlockFacts kFacts{
      "Q3_K", 11, 256, 110, {.bits = 3, .zero = 4, .group = 16, .step_bits = 6, .step_base = -32}};
  LOCKSTEP_UNPACKS uint32_t code(Bytes b, int i) { return layered<2>(b + 32, i, 32) | layered<1>(b, i, 32) << 2; }
  LOCKSTEP_UNPACKS StoredFactors scale(Bytes b, int i) {
    return {u16(b + 108), layered<4>(b + 96, i / 16, 8) | layered<2>(b + 104, i / 16, 4) << 4};
  }
};

struct Q4k {
  static constexpr BlockFacts kFacts{"Q4_K", 12, 256, 144, {.bits = 4, .has_offsets = true, .step_bits = 6}};
  LOCKSTEP_UNPACKS uint32_t code(Bytes b, int i) { return layered<4>(b + 16, i, 32); }
  LOCKSTEP_UNPACKS StoredFactors scale(Bytes b, int i) { return six_bit_steps(b, i); }
};

struct Q5k : Q4k {
  static constexpr BlockFacts kFacts{"Q5_K", 13, 256, 176, {.bits = 5, .has_offsets = true, .step_bits = 6}};
  LOCKSTEP_UNPACKS uint32_t code(Bytes b, int i) { return layered<4>(b + 48, i, 32) | layered<1>(b + 16, i, 32) << 4; }
};

struct Q6k {
  static constexpr BlockFacts kFacts{
      "Q6_K", 14, 256, 210, {.bits = 6, .zero = 32, .group = 16, .step_bits = 8, .step_base = -128}};
  LOCKSTEP_UNPACKS uint32_t code(Bytes b, int i) { return layered<4>(b, i, 64) | layered<2>(b + 128, i, 32) << 4; }
  LOCKSTEP_UNPACKS StoredFactors scale(Bytes b, int i) { return {u16(b + 208), b[192 + i / 16] ^ 0x80U}; }
};

struct Iq4xs {
  static constexpr BlockFacts kFacts{
      "IQ4_XS", 23, 256, 136, {.codes = Codes::kTable, .bits = 4, .step_bits = 6, .step_base = -32}};
  LOCKSTEP_UNPACKS uint32_t code(Bytes b, int i) { return layered<4>(b + 8, i, 16); }
  LOCKSTEP_UNPACKS StoredFactors scale(Bytes b, int i) {
    return {u16(b), nibble(b + 4, i / 32) | two(b + 2, i / 32) << 4};
  }
};

struct Iq3s {
  static constexpr BlockFacts kFacts{"IQ3_S", 21, 256, 110, grid_form(CodeTable::kIq3s, 0, 2, 9, 8, 32, 4, 0)};
  LOCKSTEP_UNPACKS uint32_t index(Bytes b, int at) { return b[2 + at] | bit(b + 66, at) << 8; }
  LOCKSTEP_UNPACKS uint32_t code(Bytes b, int i) {
    return index(b, i / 4) | index(b, i / 4 + 1) << 9 | uint32_t{b[74 + i / 8]} << 18;
  }
  LOCKSTEP_UNPACKS StoredFactors scale(Bytes b, int i) { return {u16(b), nibble(b + 106, i / 32)}; }
};

struct Iq3xxs {
  static constexpr BlockFacts kFacts{"IQ3_XXS", 18, 256, 98, grid_form(CodeTable::kIq3xxs, 512, 2, 8, 7, 32, 4, 2)};
  LOCKSTEP_UNPACKS uint32_t code(Bytes b, int i) {
    return u16(b + 2, i / 8) | (u32(b + 66, i / 32) >> (i / 8 % 4 * 7) & 127) << 16;
  }
  LOCKSTEP_UNPACKS StoredFactors scale(Bytes b, int i) { return {u16(b), u32(b + 66, i / 32) >> 28}; }
};

struct Iq2s {
  static constexpr BlockFacts kFacts{"IQ2_S", 22, 256, 82, grid_form(CodeTable::kIq2, 768, 1, 10, 8, 16, 4, 3)};
  LOCKSTEP_UNPACKS uint32_t code(Bytes b, int i) {
    return b[2 + i / 8] | two(b + 66, i / 8) << 8 | uint32_t{b[34 + i / 8]} << 10;
  }
  LOCKSTEP_UNPACKS StoredFactors scale(Bytes b, int i) { return {u16(b), nibble(b + 74, i / 16)}; }
};

struct Iq2xs {
  static constexpr BlockFacts kFacts{"IQ2_XS", 17, 256, 74, grid_form(CodeTable::kIq2, 1792, 1, 9, 7, 16, 4, 3)};
  LOCKSTEP_UNPACKS uint32_t code(Bytes b, int i) { return u16(b + 2, i / 8); }
  LOCKSTEP_UNPACKS StoredFactors scale(Bytes b, int i) { return {u16(b), nibble(b + 66, i / 16)}; }
};

struct Iq2xxs {
  static constexpr BlockFacts kFacts{"IQ2_XXS", 16, 256, 66, grid_form(CodeTable::kIq2, 2304, 1, 8, 7, 32, 4, 3)};
  LOCKSTEP_UNPACKS uint32_t code(Bytes b, int i) {
    return b[2 + i / 32 * 8 + i / 8 % 4] | (u32(b + 6, i / 32 * 2) >> (i / 8 % 4 * 7) & 127) << 8;
  }
  LOCKSTEP_UNPACKS StoredFactors scale(Bytes b, int i) { return {u16(b), u32(b + 6, i / 32 * 2) >> 28}; }
};

struct Iq1s {
  static constexpr BlockFacts kFacts{"IQ1_S", 19, 256, 50, grid_form(CodeTable::kIq1, 2560, 1, 11, 0, 32, 4, 3)};
  LOCKSTEP_UNPACKS uint32_t code(Bytes b, int i) {
    return b[2 + i / 8] | (u16(b + 34, i / 32) >> (i / 8 % 4 * 3) & 7) << 8;
  }
  LOCKSTEP_UNPACKS StoredFactors scale(Bytes b, int i) {
    const uint32_t top = u16(b + 34, i / 32) >> 12;
    return {u16(b), (top & 7) << 1 | top >> 3};
  }
};

struct Iq1m {
  static constexpr BlockFacts kFacts{"IQ1_M", 29, 256, 56, grid_form(CodeTable::kIq1, 2560, 1, 11, 1, 16, 3, 3)};
  LOCKSTEP_UNPACKS uint32_t code(Bytes b, int i) { return b[i / 8] | nibble(b + 32, i / 8) << 8; }
  LOCKSTEP_UNPACKS StoredFactors scale(Bytes b, int i) {
    uint32_t half = 0;
    for (int at = 0; at < 4; ++at) half |= u16(b + 48, at) >> 12 << (4 * at);
    return {half, u16(b + 48, i / 64) >> (i / 16 % 4 * 3) & 7};
  }
};

#undef LOCKSTEP_UNPACKS

template <typename... Types>
struct List {
  static constexpr BlockFacts kFacts[] = {Types::kFacts...};

  // Calls `body` with the type's unpacker.
  template <typename Body>
  LOCKSTEP_HOST_DEVICE static void visit(BlockType type, const Body& body) {
    ((static_cast<int>(type) == Types::kFacts.id ? body(Types{}) : void()), ...);
  }
};

using All = List<Q80, Q40, Q41, Q50, Q51, Q20, Iq4nl, Mxfp4, Nvfp4, Q2k, Q3k, Q4k, Q5k, Q6k, Iq4xs, Iq3s, Iq3xxs, Iq2s,
                 Iq2xs, Iq2xxs, Iq1s, Iq1m>;

}  // namespace unpackers

using BlockUnpackers = unpackers::All;

// Of element `at` of the blocks at `bytes`. In a grid, `at` starts a run.
template <typename Type>
LOCKSTEP_HOST_DEVICE uint32_t block_code(const uint8_t* bytes, uint64_t at) {
  return Type::code(bytes + at / Type::kFacts.columns * Type::kFacts.size_bytes, at % Type::kFacts.columns);
}
template <typename Type>
LOCKSTEP_HOST_DEVICE StoredFactors block_factors(const uint8_t* bytes, uint64_t at) {
  return Type::scale(bytes + at / Type::kFacts.columns * Type::kFacts.size_bytes, at % Type::kFacts.columns);
}

struct StripRecord {
  uint16_t halves[kMostRecordHalves] = {};

  LOCKSTEP_HOST_DEVICE uint32_t operator()(int at) const { return halves[at]; }
};

// `factors_at(column)` is asked for the first `columns` of the strip.
template <typename FactorsAt>
LOCKSTEP_HOST_DEVICE StripRecord make_record(const BlockForm& form, int columns, const FactorsAt& factors_at) {
  uint64_t steps = 0;
  uint64_t halves[2] = {};
  const auto put = [&](int at, uint64_t half) {
    halves[0] |= at < 4 ? half << (at % 4 * 16) : 0;
    halves[1] |= at < 4 ? 0 : half << (at % 4 * 16);
  };
  for (int index = 0; index * form.group < columns; ++index) {
    const StoredFactors own = factors_at(index * form.group);
    const int first = form.step_bits == 0 ? index * form.planes() : 0;
    put(first, own.scale);
    if (form.has_offsets) put(first + 1, own.offset);
    steps |= uint64_t{own.step | own.offset_step << form.step_bits} << (index * form.planes() * form.step_bits);
  }
  for (int at = 0; at < 4; ++at) put(form.planes() + at, steps >> (16 * at) & 0xFFFF);
  StripRecord record;
  for (int at = 0; at < kMostRecordHalves; ++at)
    record.halves[at] = static_cast<uint16_t>(halves[at / 4] >> (at % 4 * 16));
  return record;
}

}  // namespace lockstep
