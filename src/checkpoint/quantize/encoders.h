// Rounds finite weights to the stored formats of source.h. `values` are whole groups; the outputs have room for them.
// The bytes are the same on every machine.
#pragma once

#include <cstdint>
#include <span>

#include "base/numbers.h"

namespace lockstep {

inline constexpr float kLargestE2m1 = 6;
inline constexpr float kLargestE4m3 = 448;

// To nearest, ties to even; anything larger becomes the largest.
uint8_t to_e4m3(float value);

// Each group takes whichever of eight scales around its largest value / 6 gives the least squared error.
void encode_nvfp4(std::span<const float> values, float global_scale, uint8_t* codes, uint8_t* scales);
// Each group takes the least power of two that clips nothing.
void encode_mxfp8(std::span<const float> values, uint8_t* codes, uint8_t* scales);
void encode_fp8(std::span<const float> values, float scale, uint8_t* codes);
// `bits` is 4 or 8. Each group starts from its range, and keeps a least-squares fit of its codes where that is closer.
void encode_affine(std::span<const float> values, int bits, int group_size, uint8_t* codes, Bf16* scales, Bf16* biases);

float largest_magnitude(std::span<const float> values);

}  // namespace lockstep
