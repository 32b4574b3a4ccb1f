#include "checkpoint/blocks/blocks.h"

#include <algorithm>
#include <cmath>

#include "checkpoint/blocks/block_tables.h"

namespace lockstep {
namespace {

template <typename Key, typename Projection>
BlockType find_block_by(const Key& key, Projection projection) {
  const auto* found = std::ranges::find(BlockUnpackers::kFacts, key, projection);
  return static_cast<BlockType>(found == std::end(BlockUnpackers::kFacts) ? 0 : found->id);
}

// With its loops unrolled, each code is a few shifts at constant places.
template <typename Type>
[[gnu::flatten]] void unpack_strip_of(const uint8_t* blocks, size_t first, int columns, Strip& strip) {
  constexpr BlockForm kForm = Type::kFacts.form;
  constexpr int kCodes = 32 / kForm.code_columns();
  uint32_t* word = strip.codes;
  uint64_t window = 0;
  int filled = 0;
  for (size_t start = first / 32; start < (first + columns) / 32; ++start) {
    const uint8_t* block = blocks + 32 * start / Type::kFacts.columns * Type::kFacts.size_bytes;
    const auto place = static_cast<int>(32 * start % Type::kFacts.columns);
    if (kForm.codes != BlockForm::Codes::kGrid) filled = 0;  // as it is, but now the compiler knows
#pragma GCC unroll 32
    for (int at = 0; at < kCodes; ++at) {
      window |= uint64_t{Type::code(block, place | at * kForm.code_columns())} << filled;
      filled += kForm.bits;
      if (filled < 32) continue;
      *word++ = static_cast<uint32_t>(window);
      window >>= 32;
      filled -= 32;
    }
  }
  if (filled > 0) *word = static_cast<uint32_t>(window);
  strip.record = make_record(kForm, columns, [&](int column) { return block_factors<Type>(blocks, first + column); });
}

// Calls `take(column, code)`, with the code's value.
template <typename Take>
void for_each_code(const BlockForm& form, const Strip& strip, int columns, const Take& take) {
  const auto half = [&](int at) { return strip.codes[at / 2] >> (at % 2 * 16) & 0xFFFFU; };
  const int8_t* values = block_tables().values[static_cast<int>(form.table)];
  for (int run = 0; run < columns / kGridRun; ++run) {
    if (form.codes == BlockForm::Codes::kLinear) {
      for (int at = run * kGridRun; at < (run + 1) * kGridRun; ++at)
        take(at, static_cast<int>(stream_code(half, form.bits, at)) - form.zero);
      continue;
    }
    const uint32_t nibbles = form.codes == BlockForm::Codes::kTable
                                 ? strip.codes[run]
                                 : form.nibbles(block_tables(), stream_code(half, form.bits, run), strip.record, run);
    for (int at = 0; at < kGridRun; ++at) take(run * kGridRun + at, values[nibbles >> (4 * at) & 15]);
  }
}

}  // namespace

BlockType find_block_type(uint32_t id) {
  return find_block_by(id, [](const BlockFacts& facts) { return static_cast<uint32_t>(facts.id); });
}

BlockType find_block_type(std::string_view name) {
  return find_block_by(name, [](const BlockFacts& facts) { return std::string_view(facts.name); });
}

const BlockFacts& facts_of(BlockType type) {
  return *std::ranges::find(BlockUnpackers::kFacts, static_cast<int>(type), &BlockFacts::id);
}

size_t block_bytes(BlockType type, size_t count) { return count / facts_of(type).columns * facts_of(type).size_bytes; }

const BlockTables& block_tables() {
  static constexpr BlockTables kTables = make_block_tables();
  return kTables;
}

Strip unpack_strip(BlockType type, const std::byte* blocks, size_t first, size_t left) {
  Strip strip;
  BlockUnpackers::visit(type, [&]<typename Type>(Type) {
    unpack_strip_of<Type>(reinterpret_cast<const uint8_t*>(blocks), first,
                          static_cast<int>(std::min<size_t>(left, kStripColumns)), strip);
  });
  return strip;
}

void decode_strip(const BlockForm& form, const Strip& strip, std::span<float> out) {
  GroupFactors factors[kStripColumns / 16];
  for (int column = 0; column < std::ssize(out); column += 16)
    factors[column / 16] = form.factors(strip.record, column / form.group);
  // The product is exact, so this rounds once.
  for_each_code(form, strip, static_cast<int>(out.size()), [&](int column, int code) {
    out[column] = factors[column / 16].scale * static_cast<float>(code) + factors[column / 16].offset;
  });
}

void decode_blocks(BlockType type, const std::byte* blocks, std::span<float> out) {
  const BlockForm& form = facts_of(type).form;
  for (size_t first = 0; first < out.size(); first += kStripColumns) {
    const std::span<float> own = out.subspan(first, std::min<size_t>(kStripColumns, out.size() - first));
    const Strip strip = unpack_strip(type, blocks, first, own.size());
    if (form.table != CodeTable::kE2m1) {
      decode_strip(form, strip, own);
      continue;
    }
    for_each_code(form, strip, static_cast<int>(own.size()), [&](int column, int doubled) {
      const auto scale = static_cast<uint8_t>(strip.record(column / form.group));
      own[column] = 0.5F * static_cast<float>(doubled) * (type == kNvfp4Blocks ? e4m3_to_float : e8m0_to_float)(scale);
    });
  }
}

}  // namespace lockstep
