// A tensor that is computed from a seed instead of read. Any part of it can be made alone, on any processor.
#pragma once

#include <cstdint>

#include "base/numbers.h"

namespace lockstep {

struct Recipe {
  enum class Kind : int32_t {
    kNormalBf16,    // mean + deviation * z; from element `tail_start` on, mean + tail_deviation * z
    kNormalF32,     // the same
    kSkewedBf16,    // deviation * z in `rows` rows of `period`, each times a gain of its own: see skewed_gain
    kIdentityBf16,  // `mean` on the diagonal of a matrix `period` wide
    kBytes,         // each byte is byte_base + (random & byte_mask), which must not carry
    kCsfScales,     // slabs of `period` bytes: 16 of byte_base, then random & byte_mask
    kBlocks,        // blocks of `period` bytes: the lowest `head_bytes` of `head`, then random ones
  };
  Kind kind = Kind::kBytes;
  uint64_t seed = 0;
  float mean = 0;
  float deviation = 0;
  float tail_deviation = 0;
  uint64_t tail_start = UINT64_MAX;
  uint64_t period = 1;
  uint64_t rows = 1;
  uint32_t head = 0;
  uint8_t head_bytes = 0;
  uint8_t byte_base = 0;
  uint8_t byte_mask = 0xFF;
};

LOCKSTEP_HOST_DEVICE inline uint64_t recipe_random(uint64_t seed, uint64_t index) {
  uint64_t x = seed + (index + 1) * 0x9E3779B97F4A7C15ULL;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL;
  return x ^ (x >> 31);
}

// Near enough to normal: the sum of four uniform numbers.
LOCKSTEP_HOST_DEVICE inline float recipe_normal(const Recipe& recipe, uint64_t element) {
  const uint64_t x = recipe_random(recipe.seed, element);
  const auto sum = static_cast<int32_t>((x & 0xFFFF) + ((x >> 16) & 0xFFFF) + ((x >> 32) & 0xFFFF) + (x >> 48));
  const float z = static_cast<float>(sum - 131070) * (1.0F / 37837.2F);
  return recipe.mean + z * (element < recipe.tail_start ? recipe.deviation : recipe.tail_deviation);
}

// A router's row with a larger gain is chosen more often. The gains fall with a rank that is scattered over the rows.
// They are fitted to what is reported of the real model: a least-recently-used cache of a quarter of the experts hits
// 81 to 86%, and one of 35% of them hits 91%.
LOCKSTEP_HOST_DEVICE inline float skewed_gain(const Recipe& recipe, uint64_t row) {
  const uint64_t rank = (row * 7919 + recipe.seed % recipe.rows) % recipe.rows;
  return 0.2F + 30 / (30 + static_cast<float>(rank * 512) / static_cast<float>(recipe.rows));
}

// The stored bytes 8 * index to 8 * index + 7, little-endian.
LOCKSTEP_HOST_DEVICE inline uint64_t recipe_word(const Recipe& recipe, uint64_t index) {
  constexpr uint64_t kEveryByte = 0x0101010101010101ULL;
  uint64_t word = 0;
  switch (recipe.kind) {
    case Recipe::Kind::kNormalBf16:
      for (uint64_t i = 0; i < 4; ++i) word |= uint64_t{to_bf16(recipe_normal(recipe, 4 * index + i)).bits} << (16 * i);
      return word;
    case Recipe::Kind::kNormalF32:
      for (uint64_t i = 0; i < 2; ++i) word |= uint64_t{bits_of(recipe_normal(recipe, 2 * index + i))} << (32 * i);
      return word;
    case Recipe::Kind::kSkewedBf16:
      for (uint64_t i = 0; i < 4; ++i) {
        const float gain = skewed_gain(recipe, (4 * index + i) / recipe.period);
        word |= uint64_t{to_bf16(gain * recipe_normal(recipe, 4 * index + i)).bits} << (16 * i);
      }
      return word;
    case Recipe::Kind::kIdentityBf16:
      for (uint64_t i = 0; i < 4; ++i) {
        if ((4 * index + i) % (recipe.period + 1) == 0) word |= uint64_t{to_bf16(recipe.mean).bits} << (16 * i);
      }
      return word;
    case Recipe::Kind::kBytes:
      return recipe.byte_base * kEveryByte + (recipe_random(recipe.seed, index) & (recipe.byte_mask * kEveryByte));
    case Recipe::Kind::kBlocks:
      word = recipe_random(recipe.seed, index);
      for (uint64_t i = 0, place = 8 * index % recipe.period; i < 8;
           ++i, place = place + 1 == recipe.period ? 0 : place + 1) {
        if (place < recipe.head_bytes)
          word = (word & ~(uint64_t{255} << (8 * i))) | uint64_t{recipe.head >> (8 * place) & 255} << (8 * i);
      }
      return word;
    case Recipe::Kind::kCsfScales:
      if (8 * index % recipe.period < 16) return recipe.byte_base * kEveryByte;
      return recipe_random(recipe.seed, index) & (recipe.byte_mask * kEveryByte);
  }
  return word;
}

}  // namespace lockstep
