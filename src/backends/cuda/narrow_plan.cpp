#include "backends/cuda/narrow_plan.h"

#include <algorithm>

#include "backends/cuda/tune.h"

namespace lockstep::cuda {

NarrowPlan plan_narrow(const Context& context, const Packed& weights, const NarrowWish& wish) {
  const int budget = context.hopper() ? tune("T_BUDGET", 113) * 1024 : kPortableSharedBytes;
  NarrowPlan plan;
  plan.input_offset = round_up(wish.own_bytes, 16);
  plan.input_stride = weights.units * kUnitColumns * static_cast<int>(sizeof(Bf16)) + 16;  // 16: other banks a token
  const int fitting = std::min(kNarrowTokens, (budget * 5 / 9 - plan.input_offset) / plan.input_stride);
  if (fitting < 1) return plan;
  plan.token_groups = ceil_div(wish.tokens, fitting);
  plan.tokens = ceil_div(wish.tokens, plan.token_groups);
  plan.partial_offset = plan.input_offset + plan.tokens * plan.input_stride;

  // Two blocks on some multiprocessors are no slower than two tiles in a block, and leave none idle.
  const int blocks = std::max(1, wish.blocks / plan.token_groups);
  plan.tile_blocks =
      weights.tiles <= 2 * blocks && plan.token_groups == 1 ? weights.tiles : std::min(blocks, weights.tiles);
  const int block_tiles = ceil_div(weights.tiles, plan.tile_blocks);

  const int partial_bytes = weights.slices > 1 ? ceil_div(plan.tokens, 2) * 128 : 0;
  const int room = budget - plan.partial_offset;
  const int stage = stage_bytes(weights.format);
  const int most_teams = std::max(1, std::min(wish.warps, room / (2 * stage + partial_bytes)) / weights.slices);
  const int rounds = ceil_div(block_tiles, most_teams);
  plan.teams = ceil_div(block_tiles, rounds);

  const int warps = plan.teams * weights.slices;
  const int useful_stages = rounds * ceil_div(weights.slice_units, stage_units(weights.format));
  plan.stages = std::min({tune("T_STAGES", kMostStages), useful_stages, (room / warps - partial_bytes) / stage});
  plan.ring_offset = plan.partial_offset + warps * partial_bytes;
  plan.shared_bytes = plan.ring_offset + warps * plan.stages * stage;
  plan.prefetch_bytes = tune("T_PREFETCH", 0) * 1024;
  return plan;
}

bool narrow_pays(const NarrowPlan& plan, const Packed& weights) {
  const size_t most_bytes = static_cast<size_t>(tune("T_NARROW_MB", 33)) * 1000000;
  const size_t read_bytes = plan.token_groups * weights.banks * weights.bank_bytes();
  return plan.tokens > 0 && (plan.token_groups == 1 || (plan.token_groups <= 8 && read_bytes <= most_bytes));
}

}  // namespace lockstep::cuda
