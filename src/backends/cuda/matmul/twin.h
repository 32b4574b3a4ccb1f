// Weights with group scales take more registers, so kernels have twins for them.
#pragma once

#include <algorithm>

#include "backends/cuda/weights/packed.h"
#include "backends/cuda/weights/usual_layouts.h"

namespace lockstep::cuda {

// A large kernel starts more slowly, whichever part of it runs. So the first usual layouts have a small twin.
enum class Twin : uint8_t { kNone, kSmall, kFull };

inline Twin twin_for(const Packed& weights) {
  if (!weights.has_group_scales()) return Twin::kNone;
  return weights.layout.usual < kSmallTwinLayouts ? Twin::kSmall : Twin::kFull;
}

inline Twin twin_for(const Packed& first, const Packed& second) { return std::max(twin_for(first), twin_for(second)); }

// Whether a kernel, or its twins, can take the product as a NarrowJob. All take bf16, which routers are.
inline bool suits_twin(bool is_scaled, const Packed& weights) {
  return weights.format == Format::kBf16 || weights.has_group_scales() == is_scaled;
}

// Calls `body.template operator()<twin>()`, for one that is not kNone.
template <typename Body>
auto with_scaled_twin(Twin twin, const Body& body) {
  return twin == Twin::kSmall ? body.template operator()<Twin::kSmall>() : body.template operator()<Twin::kFull>();
}

template <typename Body>
void with_twin(Twin twin, const Body& body) {
  twin == Twin::kNone ? body.template operator()<Twin::kNone>() : with_scaled_twin(twin, body);
}

}  // namespace lockstep::cuda
