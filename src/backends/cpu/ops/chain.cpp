#include "backends/cpu/ops/ops.h"
#include "ops/chain_rule.h"

namespace lockstep {

void cpu_accept(Context& work, const Batch& batch, const Drawn* drawn, const Chain& chain) {
  if (work.reserving) return;
  for (int index = 0; index < batch.segment_count; ++index) accept_segment(batch, drawn, chain, index);
}

void cpu_extend(Context& work, const Drawn* drawn, const Chain& chain) {
  if (work.reserving) return;
  for (int index = 0; index < chain.batch.segment_count; ++index) extend_segment(drawn, chain, index);
}

}  // namespace lockstep
