#include "backends/cuda/matmul/narrow_plan.h"

#include <algorithm>

namespace lockstep::cuda {
namespace {

// A short slice that fits is one stage. Else the ring has about three, of an even number of units where they are small.
void choose_stages(NarrowPlan& plan, const Packed& weights, int ring_units, int rounds) {
  if (rounds * weights.slice_units <= ring_units) {
    plan.stage_units = weights.slice_units > 10 ? 4 : weights.slice_units;
  } else if (weights.format == Format::kNvfp4 && weights.slice_units == 2 * kShortUnits &&
             ring_units >= 2 * kShortUnits) {
    plan.stage_units = kShortUnits;  // which the kernel unrolls
  } else if (weights.has_group_scales()) {
    // Its instructions limit it, and each stage costs some.
    const int most = std::clamp(ring_units / 2, 1, weights.slice_units);
    plan.stage_units = ceil_div(weights.slice_units, ceil_div(weights.slice_units, most));
  } else {
    const int units = std::max(ring_units / 3, std::min(weights.format == Format::kNvfp4 ? 4 : 2, ring_units / 2));
    plan.stage_units = std::clamp(units / 2 * 2, 1, weights.slice_units);
  }
  const int slice_stages = ceil_div(weights.slice_units, plan.stage_units);
  plan.stages = std::min({kMostStages, rounds * slice_stages, ring_units / plan.stage_units});
}

}  // namespace

NarrowPlan plan_narrow(const Context& context, const Packed& weights, const NarrowWish& wish) {
  const int budget = context.hopper() ? kHopperHalfBytes : kPortableSharedBytes;
  NarrowPlan plan;
  if (weights.is_trellis()) return plan;
  plan.input_offset = round_up(kNarrowOwnOffset + wish.own_bytes, 128);
  plan.input_stride = weights.units * weights.unit_columns() * static_cast<int>(sizeof(Bf16));
  const int fitting =
      std::min(wish.most_tokens, (budget * 5 / 9 - plan.input_offset) / (wish.inputs * plan.input_stride));
  if (fitting < 1 || (weights.scales != nullptr && !weights.tiles_share_scales)) return plan;
  plan.token_groups = ceil_div(wish.tokens, fitting);
  plan.tokens = ceil_div(wish.tokens, plan.token_groups);
  plan.partial_offset = plan.input_offset + wish.inputs * plan.tokens * plan.input_stride;
  plan.partial_stride = weights.slices > 1 ? ceil_div(plan.tokens, 2) * 128 : 0;

  // Two blocks on some multiprocessors are no slower than two tiles in a block, and leave none idle.
  const int blocks = std::max(1, wish.blocks / plan.token_groups);
  const bool tile_a_block = weights.tiles <= (plan.token_groups == 1 ? 2 : 1) * blocks;
  plan.tile_blocks = tile_a_block ? weights.tiles : blocks;
  const int block_tiles = wish.block_tiles > 0 ? wish.block_tiles : ceil_div(weights.tiles, plan.tile_blocks);

  const int room = budget - plan.partial_offset;
  const bool is_scaled = weights.has_group_scales();
  const int unit = weights.unit_stride;
  const int least_ring_units = std::min(block_tiles * weights.slice_units, weights.format == Format::kNvfp4 ? 8 : 4);
  const int most_warps = std::min({wish.most_warps, is_scaled ? kScaledWarps : kNarrowWarps,
                                   room / (least_ring_units * unit + plan.partial_stride)});
  const int rounds = ceil_div(block_tiles, std::max(1, most_warps / weights.slices));
  plan.teams = ceil_div(block_tiles, rounds);
  plan.warps = plan.teams * weights.slices;
  plan.team_multiplier = ceil_div(256, weights.slices);

  const int ring_units = (room / plan.warps - plan.partial_stride) / unit;
  if (ring_units < 1) return {};
  choose_stages(plan, weights, ring_units, rounds);
  plan.ring_offset = plan.partial_offset + plan.warps * plan.partial_stride;
  plan.shared_bytes = plan.ring_offset + plan.warps * plan.stages * plan.stage_units * unit;
  // Beside the longer kernels of more tokens, a third stage costs them more than it saves.
  const bool fits = plan.stages * plan.stage_units >= rounds * weights.slice_units;
  plan.early_stages = std::min(plan.stages, fits ? kMostStages : plan.tokens <= 2 ? 3 : 2);
  const bool even = !is_scaled && rounds == 1 && weights.units == weights.slices * weights.slice_units;
  plan.is_short = even && weights.slice_units == kShortUnits && plan.stage_units == kShortUnits;
  plan.can_hold =
      even && weights.slice_units > kHeldUnits && plan.stages > 1 && (plan.stage_units == 2 || plan.stage_units == 4);
  plan.read_once = plan.token_groups == 1;
  return plan;
}

bool narrow_pays(const NarrowPlan& plan, const Packed& weights) {
  constexpr size_t kMostBytes = 33000000;
  constexpr int kMostGroups = 8;
  const size_t read_bytes = static_cast<size_t>(plan.token_groups) * weights.banks * weights.bank_bytes();
  return plan.tokens > 0 && (plan.token_groups == 1 || (plan.token_groups <= kMostGroups && read_bytes <= kMostBytes));
}

}  // namespace lockstep::cuda
