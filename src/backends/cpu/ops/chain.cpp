#include "backends/cpu/ops/ops.h"
#include "ops/chain_rule.h"

namespace lockstep {

void cpu_run(Context& work, const op::Accept& call) {
  const auto& [batch, drawn, chain] = call;
  if (work.reserving) return;
  for (int index = 0; index < batch.segment_count; ++index) accept_segment(batch, drawn, chain, index);
}

void cpu_run(Context& work, const op::Extend& call) {
  const auto& [drawn, chain] = call;
  if (work.reserving) return;
  for (int index = 0; index < chain.batch.segment_count; ++index) extend_segment(drawn, chain, index);
}

}  // namespace lockstep
