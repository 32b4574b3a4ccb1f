// The layouts that most weights with group scales have. The products have code for each, in which all that the
// layout says is a constant. Any other gives the same sums, by code that asks it at each unit.
#pragma once

#include "backends/cuda/weights/scaled.h"
#include "checkpoint/blocks/unpackers.h"

namespace lockstep::cuda {

constexpr HalfLayout half_of_blocks(const BlockForm& form) {
  // With offsets and no steps, a record is F16 pairs.
  const bool has_pairs = form.has_offsets && form.step_bits == 0;
  return {HalfLayout::Codes::kInteger, has_pairs ? HalfLayout::Scales::kF16Pair : HalfLayout::Scales::kOfBlocks, form};
}

inline constexpr HalfLayout kUsualHalves[] = {
    {.form = {.bits = 4, .group = 32, .has_offsets = true}},
    {.form = {.bits = 4, .group = 64, .has_offsets = true}},
    {HalfLayout::Codes::kInteger,
     HalfLayout::Scales::kF16Pair,
     {.bits = 4, .group = 128, .has_offsets = true},
     false,
     true},
    {HalfLayout::Codes::kE4m3, HalfLayout::Scales::kFloat, {.bits = 8, .group = 128}, true},
    half_of_blocks(unpackers::Q80::kFacts.form),
    half_of_blocks(unpackers::Q51::kFacts.form),
    half_of_blocks(unpackers::Q4k::kFacts.form),
    half_of_blocks(unpackers::Q5k::kFacts.form),
    half_of_blocks(unpackers::Q6k::kFacts.form),
    half_of_blocks(unpackers::Iq4nl::kFacts.form),
    half_of_blocks(unpackers::Iq3s::kFacts.form)};
inline constexpr int kUsualLayouts = sizeof kUsualHalves / sizeof(HalfLayout);
inline constexpr int kSmallTwinLayouts = 4;  // the first ones

template <int Index>
inline constexpr ScaledLayout kUsualLayout{kUsualHalves[Index], kUsualHalves[Index]};

inline ScaledLayout with_usual_index(ScaledLayout layout) {
  for (uint8_t index = 0; index < kUsualLayouts; ++index) {
    const HalfLayout usual = kUsualHalves[index].completed();
    if (layout.halves[0] == usual && layout.halves[1] == usual) layout.usual = index;
  }
  return layout;
}

}  // namespace lockstep::cuda
