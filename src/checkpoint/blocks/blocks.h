// GGUF's blocks on the host.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "checkpoint/blocks/unpackers.h"

namespace lockstep {

inline constexpr auto kMxfp4Blocks = static_cast<BlockType>(unpackers::Mxfp4::kFacts.id);
inline constexpr auto kNvfp4Blocks = static_cast<BlockType>(unpackers::Nvfp4::kFacts.id);

// kPlain if it is not served.
BlockType find_block_type(uint32_t id);
BlockType find_block_type(std::string_view name);
const BlockFacts& facts_of(BlockType type);
// `count` is a multiple of the block's columns.
size_t block_bytes(BlockType type, size_t count);
const BlockTables& block_tables();

// 128 columns of a row, as block_form.h describes them.
struct Strip {
  uint32_t codes[kStripColumns / 4] = {};
  StripRecord record;
};

// Of up to 128 of the `left` columns from `first` on. For MXFP4 and NVFP4, the record has a group's byte in each half.
Strip unpack_strip(BlockType type, const std::byte* blocks, size_t first, size_t left);
// The weights in fp32: fma(scale, code, offset). Not for MXFP4 and NVFP4.
void decode_strip(const BlockForm& form, const Strip& strip, std::span<float> out);
void decode_blocks(BlockType type, const std::byte* blocks, std::span<float> out);

}  // namespace lockstep
