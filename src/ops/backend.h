#pragma once

#include <memory>

#include "ops/device.h"
#include "ops/ops.h"
#include "ops/weight_store.h"

namespace lockstep {

// The three sides of one processor. One thread uses them at a time. A copy with one side replaced by a wrapper is a
// backend too.
struct Backend {
  Device& device;
  WeightStore& weights;
  Ops& ops;
  std::shared_ptr<void> owner;  // of the three; empty if they are borrowed

  [[nodiscard]] Backend with(Device& other) const { return {other, weights, ops, owner}; }
  [[nodiscard]] Backend with(Ops& other) const { return {device, weights, other, owner}; }
};

}  // namespace lockstep
