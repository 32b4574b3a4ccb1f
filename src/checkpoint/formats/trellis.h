// EXL3's weights. A matrix is stored turned, as tiles of 16 by 16 whose values each follow from 16 bits of a ring:
//
//     y = output_scales . turn(tiles * turn(input_scales . x))
//
// `turn` is the Hadamard transform, over the root of 128, of each run of 128 values. Both sizes are padded to such
// runs.
#pragma once

#include <cstdint>

#include "base/numbers.h"

namespace lockstep {

inline constexpr int kTurnedValues = 128;
inline constexpr float kTurnScale = 0.088388347648318447F;

enum class Codebook : uint8_t { k3inst, kMcg, kMul1 };

inline constexpr uint32_t kCodebookMultipliers[] = {89226354, 0xCBAC1FED, 0x83DCD12D};
inline constexpr uint32_t k3instAddend = 64248484;
// But in mul1, these make two F16s of the product, which are added.
inline constexpr uint32_t kHalvesMask = 0x8FFF8FFF;
inline constexpr uint32_t kHalvesFlips = 0x3B603B60;

struct TrellisForm {
  uint8_t half_bits = 0;  // for each weight
  Codebook codebook = Codebook::k3inst;

  [[nodiscard]] LOCKSTEP_HOST_DEVICE int tile_words() const { return 4 * half_bits; }
  // Words are read from their top bit down. Value p of a tile is made of the 16 bits that end just before this one.
  [[nodiscard]] LOCKSTEP_HOST_DEVICE int end_bit(int p) const { return (p + 1) * half_bits / 2; }
  [[nodiscard]] static constexpr int row_of(int p) { return p / 32 + p / 4 % 2 * 8; }
  [[nodiscard]] static constexpr int column_of(int p) { return p / 8 % 4 * 2 + p % 2 + p / 2 % 2 * 8; }
};

// It adds the product's four bytes. Every value of a codebook is rounded once, to F16.
inline float mul1_value(uint32_t state) {
  const uint32_t product = state * kCodebookMultipliers[static_cast<int>(Codebook::kMul1)];
  const auto sum = static_cast<int>((product & 255) + (product >> 8 & 255) + (product >> 16 & 255) + (product >> 24));
  return f16_to_float(to_f16(static_cast<float>(887 * sum - 452608) * 0x1p-17F));
}

}  // namespace lockstep
