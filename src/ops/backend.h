#pragma once

#include <memory>

#include "ops/device.h"
#include "ops/ops.h"
#include "ops/weight_store.h"

namespace lockstep {

class RankLoader;

// The three sides of one processor. One thread uses them at a time. A copy with one side replaced by a wrapper is a
// backend too.
struct Backend {
  Device& device;
  WeightStore& weights;
  Ops& ops;
  std::shared_ptr<void> owner;  // of the three; empty if they are borrowed
  RankPlace place;
  RankLoader* rank_loader = nullptr;  // on the rank that leads others

  [[nodiscard]] Backend with(Device& other) const { return {other, weights, ops, owner, place, rank_loader}; }
  [[nodiscard]] Backend with(Ops& other) const { return {device, weights, other, owner, place, rank_loader}; }
};

}  // namespace lockstep
